#include "agent/observe/progress_tracker.hpp"

#include <algorithm>
#include <utility>

namespace ddprun {
namespace {

constexpr int polls_per_interval = 50;
// A rank that moves less often than this in an interval is stalling, not straggling.
constexpr int least_moves = 3;

// Libraries wake now and then even while a program waits, to poll a lock or the store.
bool has_worked(const ProgressSample& before, const ProgressSample& after, Duration between) {
  const auto differs = [](std::uint64_t one, std::uint64_t other, std::int64_t allowance) {
    return std::cmp_greater(std::max(one, other) - std::min(one, other), allowance);
  };
  const std::int64_t ticks = 3 + between / 250ms;  // of 10 ms
  const std::int64_t bytes = 4096 * (1 + between / 1s);
  const bool polls_lock = after.pulse && after.pulse->polls_lock;
  const bool spins_in_mpi = after.mpi_site != 0 && after.mpi_site == before.mpi_site;
  const auto cpu_of = [&](const ProgressSample& sample) {
    // The offset keeps the difference of two rounded figures from wrapping around.
    return sample.cpu_ticks + 100 - (spins_in_mpi ? sample.main_thread.cpu_ticks : 0);
  };
  return (after.last_output != before.last_output && !polls_lock) ||
         differs(cpu_of(before), cpu_of(after), ticks) ||
         differs(before.io_bytes, after.io_bytes, bytes) ||
         (before.tcp_bytes && after.tcp_bytes &&
          differs(*before.tcp_bytes, *after.tcp_bytes, bytes));
}

}  // namespace

ProgressTracker::News ProgressTracker::take(const std::vector<ProgressSample>& samples,
                                            Duration elapsed) {
  News news;
  for (std::size_t local = 0; local < ranks_.size(); ++local) {
    Rank& rank = ranks_[local];
    const ProgressSample& sample = samples.at(local);
    rank.still_for += elapsed;
    rank.idle_for += elapsed;
    const std::uint64_t wakes =
        sample.main_thread.turns - std::exchange(rank.turns, sample.main_thread.turns);
    rank.dormant_for = wakes > (disturbed_polls_ > 0 ? 8U : 0U) ? 0s : rank.dormant_for + elapsed;
    const bool moved = has_moved(rank, sample);
    if (moved || (!sample.is_blind() &&
                  (!sample.shows_work || has_worked(rank.at_last_work, sample, rank.idle_for)))) {
      rank.at_last_work = sample;
      rank.idle_for = {};
    }
    if (!rank.at_last_work.tcp_bytes) rank.at_last_work.tcp_bytes = sample.tcp_bytes;
    if (moved) {
      rank.at_last_move = sample;
      rank.still_for = {};
      rank.moves += sample.is_blind() ? 0 : 1;
    }
    if (sample.pulse) count_waiting(rank, *sample.pulse, elapsed);
    const bool may_wait = sample.is_blind() || (sample.pulse && sample.pulse->may_be_waiting);
    if (sample.is_alive && (may_wait ? rank.still_for : rank.idle_for) >= threshold_)
      news.standing.push_back(static_cast<int>(local));
  }
  disturbed_polls_ = std::max(disturbed_polls_ - 1, 0);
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
  return has_worked(rank.at_last_work, sample, rank.idle_for);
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
