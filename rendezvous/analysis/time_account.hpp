#pragma once

#include <vector>

#include "rendezvous/base/time.hpp"
#include "rendezvous/protocol/job_events.hpp"

namespace ddprun {

// `redone` is training that a resume from an earlier step has undone.
enum class TimeUse { start_up, training, stall, recovery, redone };

// Divides a job's wall time by its events. All times count from the job's start. A program that
// shows no steps is taken to train for as long as it runs.
struct TimeAccount {
  static constexpr std::size_t most_spans = 2000;

  // Each lasts until the next begins.
  struct Span {
    TimeUse use = TimeUse::start_up;
    Duration from{};
  };

  void note(Duration at, const JobEvent& event);
  Duration total(TimeUse use, Duration now) const;
  Duration lost(Duration now) const {
    return total(TimeUse::stall, now) + total(TimeUse::recovery, now) + total(TimeUse::redone, now);
  }

  std::vector<Span> spans;
  std::vector<Duration> forgotten;  // by use: the time of the oldest spans, which were dropped
  bool has_seen_steps = false;
};

}  // namespace ddprun
