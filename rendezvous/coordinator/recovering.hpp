#pragma once

#include <string>

#include "rendezvous/coordinator/job_state.hpp"

namespace ddprun::coordinator {

// The phase between two attempts: waits for the old workers to be gone, and for enough nodes.
class Recovering {
 public:
  explicit Recovering(JobState& job) : job_(job) {}

  Transition advance();
  void send_status(const Member& member) const;

 private:
  Transition wait_for_nodes();
  Cause shortage_cause(Duration waited) const;

  JobState& job_;
  TimePoint short_since_ = never;  // since when there have been too few nodes
  std::string announced_status_;
};

}  // namespace ddprun::coordinator
