#include "rendezvous/coordinator/history_feed.hpp"

#include <algorithm>
#include <utility>
#include <variant>

#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/framing.hpp"

namespace ddprun::coordinator {

void HistoryFeed::begin(const std::vector<Member*>& nodes) {
  job_event::AttemptBegan began{job_.attempt,
                                job_.run,
                                job_.wall_clock_at(job_.started_at),
                                job_.now - job_.started_at,
                                job_.node_count,
                                job_.world_size};
  job_.keepers.clear();
  std::size_t bytes = 0;
  for (const Member* node : nodes) {
    add_keeper(*node);
    bytes += node->join.host.size() + 3;
    if (bytes < protocol::max_frame_bytes / 4) began.hosts.push_back(node->join.host);
  }
  job_.record(std::move(began));
}

void HistoryFeed::add_keeper(const Member& member) {
  if (member.assignment.node_rank < protocol::history_keepers ||
      member.join.token == job_.console_lead)
    job_.keepers.push_back(member.join.token);
}

void HistoryFeed::on_event(const Member& member, const JobEvent& event) {
  const int node_rank = member.assignment.node_rank;
  const auto take = Overloaded{
      [&](job_event::FirstStep step) {
        if (!std::exchange(has_stepped_, true)) job_.record(step);
      },
      [&](const job_event::Resumed& resume) {
        if (!std::exchange(has_resumed_, true)) job_.record(resume);
      },
      [&](const job_event::Usage& usage) {
        usage_ = {std::max(usage_.step_time, usage.step_time),
                  std::max(usage_.memory, usage.memory),
                  std::max(usage_.gpu_memory, usage.gpu_memory)};
        if (node_rank == 0) job_.record(std::exchange(usage_, {}));
      },
      [&](const job_event::GpuWarning& warning) {
        job_.record(job_event::GpuWarning{node_rank, member.join.host, printable(warning.text)});
      },
      [](const auto&) {},
  };
  std::visit(take, event);
}

}  // namespace ddprun::coordinator
