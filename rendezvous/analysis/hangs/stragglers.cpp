#include "rendezvous/analysis/hangs/stragglers.hpp"

#include <algorithm>
#include <utility>

#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// Shares may come from a few dozen samples, so among many ranks one is always low by chance. It
// is not the same one each time.
constexpr int persistent = 5;
constexpr double least_cost = 0.15;

}  // namespace

Stragglers::Stragglers(std::vector<NodeEvidence> nodes) : nodes_(std::move(nodes)) {
  for (const NodeEvidence& node : nodes_) {
    waiting_shares_.resize(
        std::max<std::size_t>(waiting_shares_.size(), node.first_rank + node.worker_count));
  }
}

std::optional<job_event::Straggler> Stragglers::on_pace(int node_rank, const protocol::Pace& pace) {
  const NodeEvidence& node = nodes_.at(node_rank);
  if (std::ssize(pace.waited) != node.worker_count || pace.interval <= 0s) return std::nullopt;
  for (int local = 0; local < node.worker_count; ++local) {
    waiting_shares_[node.first_rank + local] =
        std::min(1.0, std::chrono::duration<double>(pace.waited[local]) / pace.interval);
    gpu_warnings_.erase(node.first_rank + local);
    if (local < std::ssize(pace.gpu_warnings) && !pace.gpu_warnings[local].empty())
      gpu_warnings_[node.first_rank + local] = printable(pace.gpu_warnings[local]);
  }
  heard_.insert(node_rank);
  if (heard_.size() < nodes_.size() || waiting_shares_.size() < 2) return std::nullopt;
  heard_.clear();
  return close_interval(pace.interval);
}

std::optional<job_event::Straggler> Stragglers::close_interval(Duration interval) {
  const int last =
      static_cast<int>(std::ranges::min_element(waiting_shares_) - waiting_shares_.begin());
  std::vector<double> sorted = waiting_shares_;
  std::ranges::sort(sorted);
  // The time that the job would gain if the straggler kept up with the slowest quarter of ranks.
  const double cost = sorted[std::max<std::size_t>(1, sorted.size() / 4)] - sorted[0];
  if (last != std::exchange(suspect_, last) || cost < least_cost) {
    streak_ = 0;
    watched_ = lost_ = {};
  }
  if (cost < least_cost) return std::nullopt;
  watched_ += interval;
  lost_ += std::chrono::duration_cast<Duration>(interval * cost);
  if (++streak_ < persistent || !named_.insert(last).second) return std::nullopt;

  const auto node = std::ranges::find_if(nodes_, [&](const NodeEvidence& each) {
    return last >= each.first_rank && last < each.first_rank + each.worker_count;
  });
  return job_event::Straggler{last,
                              node == nodes_.end() ? "an unknown host" : node->host,
                              lost_,
                              watched_,
                              gpu_warnings_[last],
                              node == nodes_.end() ? 0 : node->node_rank};
}

}  // namespace ddprun
