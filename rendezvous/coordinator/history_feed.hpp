#pragma once

#include <vector>

#include "rendezvous/coordinator/job_state.hpp"

namespace ddprun::coordinator {

// Turns what an attempt's nodes report into events for the job's history.
class HistoryFeed {
 public:
  explicit HistoryFeed(JobState& job) : job_(job) {}

  // `nodes` are by node rank.
  void begin(const std::vector<Member*>& nodes);
  void add_keeper(const Member& member);
  void on_event(const Member& member, const JobEvent& event);

 private:
  JobState& job_;
  bool has_stepped_ = false;
  bool has_resumed_ = false;
  job_event::Usage usage_;  // since node 0 last sent its own
};

}  // namespace ddprun::coordinator
