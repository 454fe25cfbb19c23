#include "agent/watch/progress_tracker.hpp"

#include <algorithm>
#include <utility>

namespace ddprun {
namespace {

constexpr int polls_per_interval = 50;
// A rank that moves less often than this in an interval is stalling, not straggling.
constexpr int least_moves = 3;

}  // namespace

ProgressTracker::News ProgressTracker::take(const std::vector<ProgressSample>& samples,
                                            Duration elapsed) {
  News news;
  for (std::size_t local = 0; local < ranks_.size(); ++local) {
    Rank& rank = ranks_[local];
    const ProgressSample& sample = samples.at(local);
    rank.still_for += elapsed;
    if (has_moved(rank, sample)) {
      rank.at_last_move = sample;
      rank.still_for = {};
      rank.moves += sample.is_blind() ? 0 : 1;
    }
    if (sample.pulse) count_waiting(rank, *sample.pulse, elapsed);
    const bool may_wait = sample.is_blind() || (sample.pulse && sample.pulse->may_be_waiting);
    if (sample.is_alive && may_wait && rank.still_for >= threshold_)
      news.standing.push_back(static_cast<int>(local));
  }
  interval_ += elapsed;
  if (++polls_ == polls_per_interval) news.pace = close_interval();
  return news;
}

Duration ProgressTracker::still_for(int local_rank,
                                    const std::optional<protocol::Pulse>& latest) const {
  const Rank& rank = ranks_.at(local_rank);
  const ProgressSample sample{.pulse = latest};
  return !sample.is_blind() && has_moved(rank, sample) ? Duration() : rank.still_for;
}

bool ProgressTracker::has_moved(const Rank& rank, const ProgressSample& sample) {
  const ProgressSample& before = rank.at_last_move;
  if (before.is_blind() != sample.is_blind()) return true;
  if (before.pulse && sample.pulse && !sample.is_blind())
    return before.pulse->moves != sample.pulse->moves;
  // Libraries wake now and then even while a program waits. A tick is 10 ms.
  const auto allowance = static_cast<std::uint64_t>(3 + rank.still_for / 250ms);
  return sample.last_output != before.last_output || sample.cpu_ticks < before.cpu_ticks ||
         sample.cpu_ticks - before.cpu_ticks > allowance;
}

void ProgressTracker::count_waiting(Rank& rank, const protocol::Pulse& pulse, Duration elapsed) {
  if (pulse.waited) {
    rank.waited += std::max(*pulse.waited - std::exchange(rank.waited_in_all, *pulse.waited), {});
  } else if (pulse.is_waiting.value_or(false)) {
    rank.waited += elapsed;
  }
}

std::optional<protocol::Pace> ProgressTracker::close_interval() {
  polls_ = 0;
  protocol::Pace pace{.interval = std::exchange(interval_, {})};
  bool all_move = true;
  for (Rank& rank : ranks_) {
    pace.waited.push_back(std::exchange(rank.waited, {}));
    const std::optional<protocol::Pulse>& pulse = rank.at_last_move.pulse;
    const bool is_measured = pulse && (pulse->waited || pulse->is_waiting);
    all_move = std::exchange(rank.moves, 0) >= least_moves && is_measured && all_move;
  }
  return all_move ? std::optional(pace) : std::nullopt;
}

}  // namespace ddprun
