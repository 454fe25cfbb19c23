#pragma once

#include <string>

#include "rendezvous/coordinator/job_state.hpp"

namespace ddprun::coordinator {

// The phase in which a job waits for enough nodes to start its first attempt.
class Assembling {
 public:
  explicit Assembling(JobState& job) : job_(job) {}

  Transition add(const Member& member);
  void withdraw(Member& member);
  // Called when a node that may have been one of the job's is refused.
  void on_refusal();
  Transition check_deadlines();
  void send_status(const Member& member) const;

 private:
  JobState& job_;
  TimePoint last_call_ = never;         // when the job starts even if it is not full
  TimePoint refusal_deadline_ = never;  // when a refused node fails a job that lacks nodes
  std::string announced_status_;
};

}  // namespace ddprun::coordinator
