#pragma once

#include <vector>

#include "rendezvous/coordinator/job_state.hpp"

namespace ddprun::coordinator {

// The last phase: the job is over, and the server stays to deliver the verdict.
class Ended {
 public:
  // Completes the verdict, and sends it to every node.
  Ended(JobState& job, Verdict verdict);

  const Verdict& verdict() const { return verdict_; }
  // Whether nobody who could still ask for the verdict is left.
  bool is_done() const;
  void check_deadlines();
  void send_status(const Member& member) const { job_.send(member, verdict_); }

  // After a stop, each node says how its workers ended. All then hear of any failures.
  void on_shutdown_report(Member& member, std::vector<Cause> causes);
  void stop_waiting_for(Member& member);

 private:
  JobState& job_;
  Verdict verdict_;
  TimePoint latecomers_until_;
  TimePoint leave_by_;
  int owed_reports_ = 0;
  protocol::ShutdownFailures failures_;
};

}  // namespace ddprun::coordinator
