// What the coordinator does about a job that runs, but may not be moving.

#include <fmt/core.h>

#include "rendezvous/coordinator/coordinator.hpp"
#include "rendezvous/protocol/overloaded.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {

std::vector<NodeFile> Coordinator::node_files() const {
  std::vector<NodeFile> files;
  files.reserve(nodes_.size());
  for (const Member* node : nodes_) {
    files.push_back({.node_rank = node->assignment.node_rank,
                     .host = node->join.host,
                     .first_rank = node->assignment.first_rank,
                     .worker_count = node->assignment.workers,
                     .as_of = node->last_heard});
  }
  return files;
}

void Coordinator::on_progress(const Member& member, protocol::Message& message) {
  const int node_rank = member.assignment.node_rank;
  if (inquest_) {
    if (auto* const sightings = std::get_if<protocol::Sightings>(&message))
      inquest_->record_sightings(node_rank, std::move(*sightings));
    return;
  }
  const auto desk = [&]() -> StallDesk& {
    return desk_ ? *desk_ : desk_.emplace(node_files(), member.join.timeouts);
  };
  std::visit(Overloaded{
                 [&](const protocol::Standstill& standstill) {
                   desk().on_standstill(node_rank, standstill.ranks, member.join.timeouts, now_);
                 },
                 [&](protocol::Sightings& sightings) {
                   desk().on_sightings(node_rank, std::move(sightings));
                 },
                 [&](protocol::WantsPicture) { desk().on_wants_picture(node_rank); },
                 [&](const protocol::Pace& pace) {
                   if (!stragglers_) stragglers_.emplace(node_files());
                   if (std::optional<std::string> warning = stragglers_->on_pace(node_rank, pace))
                     broadcast(protocol::Notice{std::move(*warning)});
                 },
                 [](const auto&) {},
             },
             message);
}

void Coordinator::tend_desk() {
  if (inquest_ || verdict_) desk_.reset();
  if (!desk_) return;
  for (StallDesk::Action& action : desk_->step(now_)) {
    std::visit(Overloaded{
                   [&](StallDesk::Send& order) {
                     for (const int node : order.nodes) send(*nodes_[node], order.message);
                     if (order.nodes.empty()) broadcast(std::move(order.message));
                   },
                   [&](Cause& cause) { open_inquest(false).record_fault(std::move(cause)); },
               },
               action);
  }
}

void Coordinator::note_outlasting_ranks() {
  outlasting_notice_ = never;
  if (verdict_) return;
  std::vector<int> finished;
  std::vector<int> running;
  for (const Member* node : nodes_) {
    for (int local_rank = 0; local_rank < node->assignment.workers; ++local_rank) {
      const int rank = node->assignment.first_rank + local_rank;
      (node->finished_ranks.contains(rank) ? finished : running).push_back(rank);
    }
  }
  broadcast(protocol::Notice{fmt::format(
      "{} finished, but {} still running; a rank that waits for a finished one "
      "waits until its own timeout",
      rank_list(finished), rank_list(running) + (running.size() == 1 ? " is" : " are"))});
}

}  // namespace ddprun
