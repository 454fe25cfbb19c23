// A standalone server stores nothing. After it was away, it rebuilds a job from what the nodes say.

#include <algorithm>

#include <fmt/core.h>

#include "rendezvous/coordinator/coordinator.hpp"
#include "rendezvous/protocol/timing.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

// Agents redial several times a second, and a dial may take three.
constexpr Duration time_to_return = 10s;

}  // namespace

bool Coordinator::can_resume(const protocol::Join& join) const {
  if (!stands_alone_ || !join.resuming || !join.held) return false;
  const protocol::Assignment& held = *join.held;
  return is_deserted() || (held.run == run_ && held.node_count == std::ssize(nodes_) &&
                           nodes_[held.node_rank]->is_absent);
}

void Coordinator::resume(LinkId link, Applicant applicant) {
  Member& member = members_[applicant.join.token];
  static_cast<Applicant&>(member) = std::move(applicant);
  member.assignment = member.join.held.value_or(protocol::Assignment{});
  member.joined_at = now_;

  if (nodes_.empty()) {
    run_ = member.assignment.run;
    started_at_ = now_ - member.join.running_for;
    absent_nodes_ = member.assignment.node_count;
    absent_until_ = now_ + time_to_return;
    for (int node_rank = 0; node_rank < absent_nodes_; ++node_rank) {
      Member& stand_in = stand_ins_.emplace_back();
      stand_in.is_absent = stand_in.gone = true;
      stand_in.join = {.host = "not heard from since the server came back",
                       .timeouts = member.join.timeouts};
      stand_in.assignment = {
          .node_rank = node_rank, .workers = 0, .world_size = member.assignment.world_size};
      nodes_.push_back(&stand_in);
    }
  }
  nodes_[member.assignment.node_rank] = &member;
  desk_.reset();
  stragglers_.reset();
  ++present_;
  if (--absent_nodes_ == 0) absent_until_ = never;
  rebind(member, link);
  check_by(now_);
}

// They may have finished meanwhile, so their absence alone ends nothing.
void Coordinator::stop_waiting_for_absent() {
  absent_until_ = never;
  std::vector<int> absent;
  for (const Member* node : nodes_) {
    if (node->is_absent) absent.push_back(node->assignment.node_rank);
  }
  if (verdict_) return;
  broadcast(protocol::Notice{fmt::format(
      "{} did not come back to the rendezvous server, so the verdict will cover only the others",
      rank_list(absent, "node"))});
  end_if_finished();
}

// When every node falls silent at once, it is the server that is cut off.
bool Coordinator::hears_nobody() const {
  if (!stands_alone_ || nodes_.empty() || inquest_ || verdict_) return false;
  return std::ranges::all_of(nodes_, [this](const Member* node) {
    return node->gone || !node->link ||
           now_ - node->last_heard >= 2 * timing::heartbeat(node->join.timeouts.node);
  });
}

void Coordinator::forget_job() {
  for (auto& [token, member] : members_) {
    unlink(member);
    member.gone = true;
  }
  done_ = true;
}

}  // namespace ddprun
