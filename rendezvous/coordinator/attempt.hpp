#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/coordinator/failure_collector.hpp"
#include "rendezvous/coordinator/history_feed.hpp"
#include "rendezvous/coordinator/job_state.hpp"
#include "rendezvous/coordinator/key_value_store.hpp"
#include "rendezvous/coordinator/progress_monitor.hpp"
#include "rendezvous/coordinator/software.hpp"

namespace ddprun::coordinator {

// The phase in which workers run, from their assignments to the attempt's verdict.
class Attempt {
 public:
  // Chooses the nodes, and sends them their ranks.
  explicit Attempt(JobState& job);
  // Takes up an attempt that began under an earlier standalone server. Each node's place stays
  // empty until that node returns.
  Attempt(JobState& job, const protocol::JobTerms& terms, int master_port, TimePoint began);
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;
  ~Attempt() = default;

  // The sender takes part in this attempt.
  void on_message(Member& member, protocol::Message& message);
  void on_loss(const Member& member, const std::string& how, TimePoint last_heard);
  // These end the job, even if restarts are left.
  void on_stop(const StopRequest& request);
  void on_abort(Cause cause);
  // Ends the attempt as for a resize, unless it has failed already.
  void on_drain(const Member& member);

  // Passes a viewer's request on to the nodes that it concerns, and returns their number.
  int pass_on(const inspection::Ask& ask);

  // Whether this returning node's place is empty.
  bool awaits(const protocol::Assignment& held) const;
  void resume(Member& member, protocol::Assignment held);
  void stop_waiting_for_absent();

  void check_deadlines() { progress_.check_deadlines(); }
  void allow_more_time(Duration extra);
  Transition advance();
  TimePoint next_wake() const;
  void send_status(const Member& member) const;
  // Tells the nodes to end their workers, for another attempt.
  void end(EndAttempt ending);

  bool has_failed() const { return collector_.has_value(); }

 private:
  // The verdict waits while someone looks at the rank that it names.
  struct PostMortem {
    Verdict verdict;
    TimePoint until;
  };

  void on_event(const Member& member, JobEvent& event);
  void on_ready(Member& member);
  void on_finished(Member& member, protocol::Finished finished);
  void on_evidence(int node_rank, protocol::Evidence evidence);
  void deliver(const std::vector<KeyValueStore::Reply>& replies);
  FailureCollector& collect_failure(bool settle = false);
  protocol::Gather gather_message(const FailureCollector& collector) const;
  Transition conclude_failure(FailureCollector& collector);
  Transition restart_or_end(Verdict verdict);
  Transition conclude_success();
  Transition grow_if_due();
  Transition resize(std::string why);
  Verdict measured(Verdict verdict) const;

  JobState& job_;
  TimePoint began_;
  std::vector<Member*> nodes_;    // by node rank
  std::deque<Member> stand_ins_;  // for nodes that have not come back to a new server
  int absent_nodes_ = 0;
  int ready_nodes_ = 0;
  int finished_nodes_ = 0;
  bool any_rank_finished_ = false;
  TimePoint growth_due_ = never;
  std::string drained_host_;
  KeyValueStore store_;
  SoftwareList software_;
  ProgressMonitor progress_{job_, nodes_};
  HistoryFeed history_{job_};
  std::optional<PostMortem> post_mortem_;
  std::optional<FailureCollector> collector_;  // after a failure
  bool is_settling_ = false;  // nodes let ranks that are about to fail do so before they answer
  bool is_last_ = false;      // a stop or an abort has come
};

}  // namespace ddprun::coordinator
