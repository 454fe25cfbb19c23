#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "agent/observe/work_counters.hpp"
#include "rendezvous/protocol/worker_messages.hpp"

namespace ddprun {

// What one poll found out about one rank.
struct ProgressSample {
  bool is_alive = true;
  std::optional<protocol::Pulse> pulse;  // its latest, which may be old

  // Activity counters, summed over the rank's processes. Read only if the pulse (the worker's own
  // progress report) shows no progress.
  std::uint64_t cpu_ticks = 0;
  TimePoint last_output;
  std::uint64_t io_bytes = 0;
  std::optional<std::uint64_t> tcp_bytes;
  std::uint64_t mpi_site = 0;  // names the MPI call that it was seen in
  ThreadWork main_thread;
  bool shows_work = false;

  bool is_blind() const { return !pulse || !pulse->moves; }
};

// Tracks how long each of a node's ranks has made no progress, and how much time it spends waiting.
// Does no I/O and reads no clock.
class ProgressTracker {
 public:
  struct News {
    std::vector<int> standing;  // local ranks
    std::optional<protocol::Pace> pace;
  };

  ProgressTracker(int workers, Duration threshold) : threshold_(threshold), ranks_(workers) {}

  // `elapsed` leaves out any time in which the agent did not run.
  News take(const std::vector<ProgressSample>& samples, Duration elapsed);

  // `latest` may be newer than the last poll.
  Duration still_for(int local_rank, const std::optional<protocol::Pulse>& latest) const;
  bool is_idle(int local_rank) const { return ranks_.at(local_rank).at_last_move.is_blind(); }
  // How long the rank has shown neither progress nor CPU, I/O or output activity.
  Duration idle_for(int local_rank) const { return ranks_.at(local_rank).idle_for; }
  // How long its main thread has not woken at all.
  Duration dormant_for(int local_rank) const { return ranks_.at(local_rank).dormant_for; }
  // Taking a stack wakes a thread a few times, which shows by the polls that follow.
  void expect_wakes(int polls) { disturbed_polls_ = polls; }
  bool stands_still(int local_rank) const { return ranks_.at(local_rank).still_for > 0s; }

 private:
  struct Rank {
    ProgressSample at_last_move;
    Duration still_for{};
    ProgressSample at_last_work;
    Duration idle_for{};
    std::uint64_t turns = 0;
    Duration dormant_for{};

    // In this interval.
    int moves = 0;
    Duration waited{};
    Duration waited_in_all{};
  };

  static bool has_moved(const Rank& rank, const ProgressSample& sample);
  static void count_waiting(Rank& rank, const protocol::Pulse& pulse, Duration elapsed);
  std::optional<protocol::Pace> close_interval();

  Duration threshold_;
  std::vector<Rank> ranks_;
  int polls_ = 0;
  int disturbed_polls_ = 0;
  Duration interval_{};
};

}  // namespace ddprun
