#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "rendezvous/coordinator/events.hpp"
#include "rendezvous/coordinator/phases.hpp"
#include "rendezvous/coordinator/quorum.hpp"
#include "rendezvous/coordinator/signal_relay.hpp"

namespace ddprun {

// One job's state machine at the rendezvous server. It hands each event to the job's current phase
// (phases.hpp), and notices silent nodes. Does no I/O and reads no clock.
class Coordinator {
 public:
  // A restartable job does not start before `wary_until`: the server may have forgotten a running
  // instance, whose nodes need time to reconnect.
  explicit Coordinator(std::string job_id, bool stands_alone = false, TimePoint wary_until = {})
      : job_(std::make_unique<coordinator::Job>(std::move(job_id), stands_alone, wary_until)) {}

  // For a server that was elected. `own` is the join of the node that hosts it.
  Coordinator(std::string job_id, const Inheritance& inheritance, const protocol::Join& own,
              TimePoint now);

  std::vector<coordinator::Action> step(coordinator::Event event, TimePoint now);

  // When the caller must next send a Tick.
  TimePoint next_wake() const;

  bool has_started() const { return job_->has_started(); }
  bool has_ended() const { return job_->is_in<coordinator::Ended>(); }
  bool is_over() const { return job_->is_over(); }
  bool may_restart() const { return job_->may_restart(); }
  // Whether this node could join a later attempt of the job.
  bool could_take(const protocol::Join& join) const;

  // The job has ended, and nobody who could still ask for the verdict is left.
  bool is_done() const { return is_done_; }
  // No node is waiting for the job to start or restart.
  bool is_deserted() const;
  // Null until the job has ended.
  const Verdict* verdict() const;

  // The id of this run of the job; empty until the job starts.
  const std::string& run() const { return job_->run; }
  const std::string& job_id() const { return job_->id; }
  int attempt() const { return job_->attempt; }

 private:
  void on(coordinator::Received& received);
  void on(const coordinator::ForeignJoin& foreign);
  void on(coordinator::Closed closed);
  void on(coordinator::Tick /*tick*/) {}
  void on(coordinator::Leaving leaving);
  void on_message(Member& member, protocol::Envelope& envelope);
  void on_stop(const Member& member, int signal);
  void on_drain(Member& member, int signal);
  void on_goodbye(Member& member);
  void on_relay(const Member& member, int signal);
  void on_ask(const Member& member, inspection::Ask& ask);
  void on_cleared(Member& member, const protocol::Cleared& cleared, int of_attempt);

  void advance();
  void release_drained();
  void resign(protocol::Message last_word);
  void check_deadlines();
  void check_silence(Member& member);
  void lose(Member& member, const std::string& how);
  void forgive(Duration absence);
  void trace_event(const coordinator::Event& event);

  std::unique_ptr<coordinator::Job> job_;
  SignalRelay relay_;
  bool is_done_ = false;
  bool has_heard_of_job_ = false;  // of one that ran at this endpoint before this server
  bool has_drained_nodes_ = false;
  std::optional<protocol::Message> last_word_;  // set once the server decides nothing more
};

}  // namespace ddprun
