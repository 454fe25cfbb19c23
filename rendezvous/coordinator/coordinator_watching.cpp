// What the coordinator does about a job that runs, but may not be moving.

#include <set>

#include "rendezvous/coordinator/coordinator.hpp"
#include "rendezvous/protocol/overloaded.hpp"

namespace ddprun {

std::vector<NodeFile> Coordinator::node_files(const Attempt& attempt) {
  std::vector<NodeFile> files;
  files.reserve(attempt.nodes.size());
  for (const Member* node : attempt.nodes) {
    files.push_back({.node_rank = node->assignment.node_rank,
                     .host = node->join.host,
                     .first_rank = node->assignment.first_rank,
                     .worker_count = node->assignment.workers,
                     .as_of = node->last_heard});
  }
  return files;
}

StallDesk& Coordinator::desk_of(Attempt& attempt, const Member& member) {
  return attempt.desk ? *attempt.desk
                      : attempt.desk.emplace(node_files(attempt), member.join.timeouts);
}

void Coordinator::on_progress(Attempt& attempt, const Member& member, protocol::Message& message) {
  const int node_rank = member.assignment.node_rank;
  if (attempt.inquest) {
    if (auto* const sightings = std::get_if<protocol::Sightings>(&message))
      attempt.inquest->record_sightings(node_rank, std::move(*sightings));
    return;
  }
  const auto desk = [&]() -> StallDesk& { return desk_of(attempt, member); };
  std::visit(
      Overloaded{
          [&](const protocol::Standstill& standstill) {
            desk().on_standstill(node_rank, standstill.ranks, member.join.timeouts, now_);
          },
          [&](protocol::Sightings& sightings) {
            desk().on_sightings(node_rank, std::move(sightings));
          },
          [&](protocol::WantsPicture) { desk().on_wants_picture(node_rank); },
          [&](const protocol::Pace& pace) {
            if (!attempt.stragglers) attempt.stragglers.emplace(node_files(attempt));
            if (std::optional<std::string> warning = attempt.stragglers->on_pace(node_rank, pace))
              broadcast(protocol::Notice{std::move(*warning)});
          },
          [](const auto&) {},
      },
      message);
}

void Coordinator::tend_desk(Attempt& attempt) {
  if (attempt.inquest) attempt.desk.reset();
  if (!attempt.desk) return;
  for (StallDesk::Action& action : attempt.desk->step(now_)) {
    std::visit(
        Overloaded{
            [&](StallDesk::Send& order) {
              for (const int node : order.nodes) send(*attempt.nodes[node], order.message);
              if (order.nodes.empty()) broadcast(std::move(order.message));
            },
            [&](Cause& cause) { open_inquest(attempt, false).record_fault(std::move(cause)); },
        },
        action);
  }
}

void Coordinator::note_outlasting_ranks(Attempt& attempt) {
  attempt.outlasting_notice = never;
  std::set<int> running;
  for (const Member* node : attempt.nodes) {
    for (int local_rank = 0; local_rank < node->assignment.workers; ++local_rank) {
      const int rank = node->assignment.first_rank + local_rank;
      if (!node->part.finished_ranks.contains(rank)) running.insert(rank);
    }
  }
  desk_of(attempt, *attempt.nodes.front()).on_outlasting(std::move(running));
}

}  // namespace ddprun
