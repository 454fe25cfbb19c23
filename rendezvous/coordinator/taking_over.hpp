#pragma once

#include <optional>
#include <string>

#include "rendezvous/coordinator/job_state.hpp"
#include "rendezvous/coordinator/quorum.hpp"

namespace ddprun::coordinator {

// The first phase of a server that was elected: waits for the job's nodes to find it, and then ends
// the attempt that the old server left behind.
class TakingOver {
 public:
  // Restores the job's budget and history. `own` is the join of the node that hosts the server.
  TakingOver(JobState& job, const Inheritance& inheritance, const protocol::Join& own);

  // A node of the job has come, and says how far it had got.
  void welcome(Member& member);
  // Call once a majority has accepted this server.
  Transition advance();
  void send_status(const Member& member) const;
  // Tells the nodes to end their workers, for another attempt.
  void end(EndAttempt ending);

 private:
  Cause cause_of_loss() const;

  JobState& job_;
  protocol::Voter old_server_;
  std::optional<int> old_servers_rank_;
  std::string how_lost_;
  TimePoint attempt_began_;
  int awaited_ = 0;  // nodes of the attempt
  bool has_attempt_begun_ = false;
  bool is_old_server_here_ = false;
};

}  // namespace ddprun::coordinator
