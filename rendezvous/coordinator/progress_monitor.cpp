#include "rendezvous/coordinator/progress_monitor.hpp"

#include <set>
#include <utility>
#include <variant>

#include "rendezvous/base/overloaded.hpp"

namespace ddprun::coordinator {

std::vector<NodeEvidence> node_evidence(const std::vector<Member*>& nodes) {
  std::vector<NodeEvidence> evidence;
  evidence.reserve(nodes.size());
  for (const Member* node : nodes) {
    evidence.push_back({.node_rank = node->assignment.node_rank,
                        .host = node->join.host,
                        .first_rank = node->assignment.first_rank,
                        .worker_count = node->assignment.workers,
                        .as_of = node->last_heard});
  }
  return evidence;
}

HangDetector& ProgressMonitor::detector_for(const Member& member) {
  return detector_ ? *detector_
                   : detector_.emplace(node_evidence(nodes_), member.join.terms.timeouts);
}

void ProgressMonitor::on_message(const Member& member, protocol::Message& message) {
  const int node_rank = member.assignment.node_rank;
  std::visit(Overloaded{
                 [&](const protocol::Standstill& standstill) {
                   detector_for(member).on_standstill(node_rank, standstill.ranks,
                                                      member.join.terms.timeouts, job_.now);
                 },
                 [&](protocol::NodeSnapshot& snapshots) {
                   detector_for(member).on_snapshots(node_rank, std::move(snapshots));
                 },
                 [&](protocol::WantsStacks) { detector_for(member).on_wants_stacks(node_rank); },
                 [&](const protocol::Pace& pace) {
                   if (!stragglers_) stragglers_.emplace(node_evidence(nodes_));
                   if (auto straggler = stragglers_->on_pace(node_rank, pace))
                     job_.announce(std::move(*straggler));
                 },
                 [](const auto&) {},
             },
             message);
}

void ProgressMonitor::on_first_finished_rank(const Member& member) {
  const std::optional<Duration> patience = member.join.terms.timeouts.stall_warn;
  if (patience) outlasting_notice_ = job_.now + *patience;
  job_.check_by(outlasting_notice_);
}

void ProgressMonitor::reset() {
  detector_.reset();
  stragglers_.reset();
}

void ProgressMonitor::check_deadlines() {
  if (job_.now < outlasting_notice_) {
    job_.check_by(outlasting_notice_);
    return;
  }
  outlasting_notice_ = never;
  std::set<int> running;
  for (const Member* node : nodes_) {
    for (int local_rank = 0; local_rank < node->assignment.workers; ++local_rank) {
      const int rank = node->assignment.first_rank + local_rank;
      if (!node->part.finished_ranks.contains(rank)) running.insert(rank);
    }
  }
  detector_for(*nodes_.front()).on_outlasting(std::move(running));
}

std::optional<Cause> ProgressMonitor::advance() {
  std::optional<Cause> ending;
  if (!detector_) return ending;
  const auto carry_out = Overloaded{
      [&](HangDetector::Send& order) {
        for (const int node : order.nodes) job_.send(*nodes_[node], order.message);
        if (!order.nodes.empty()) return;
        if (auto* const notice = std::get_if<protocol::Notice>(&order.message)) {
          job_.announce(std::move(notice->event));
        } else {
          job_.broadcast(std::move(order.message));
        }
      },
      [&](HangDetector::EndJob& end) {
        job_.record(job_event::StoodStill{end.waited});
        ending = std::move(end.cause);
      },
  };
  for (HangDetector::Action& action : detector_->step(job_.now)) std::visit(carry_out, action);
  return ending;
}

}  // namespace ddprun::coordinator
