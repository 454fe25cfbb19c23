#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "agent/lifecycle/attempt_record.hpp"
#include "agent/lifecycle/events.hpp"
#include "agent/lifecycle/phases.hpp"
#include "agent/lifecycle/succession.hpp"
#include "rendezvous/analysis/job_evidence.hpp"

namespace ddprun {

// One agent's state machine, from joining a job to exiting; phases.hpp has the phases. Does no I/O
// and reads no clock. The final verdict comes from the server, or is reached locally if the server
// is unreachable.
class Lifecycle {
 public:
  // `server_name` completes "waiting for ...".
  // A failure that a scheduler's signal could explain raises no alarm for `alarm_delay`, in case
  // that signal is about to reach ddprun too.
  Lifecycle(protocol::Join join, std::string server_name, TimePoint now, Duration alarm_delay = {});

  std::vector<lifecycle::Action> step(lifecycle::Event event, TimePoint now);

  // When the caller must next send a Tick.
  TimePoint next_wake() const;

  // Empty until the job has started.
  const std::string& run() const { return join_.run; }
  bool is_spare() const { return has_started() && !resume_state_; }
  const lifecycle::phase::Any& current_phase() const { return phase_; }

 private:
  static constexpr const char* closed_for_good = "closed its connection and did not come back";

  // The connection to the rendezvous server.
  struct Server {
    std::string name;
    TimePoint last_heard;  // or when the connection closed
    bool is_connected = false;
    TimePoint connected_at;
    bool has_answered = false;  // on this connection
    bool warned_of_silence = false;
    std::string trouble = "no answer";
    TimePoint next_heartbeat = never;
    std::optional<protocol::Peer> node;  // the node that hosts the server; absent if standalone
    TimePoint must_answer_by = never;    // since another voter has lost it
    std::string how_lost = closed_for_good;
    std::optional<Cause> why_resigned;
  };

  // Supervising: in lifecycle.cpp.
  void on(lifecycle::Received& received);
  void on(lifecycle::Faulted& faulted);
  void on(lifecycle::Abandoned& abandoned);
  void on(lifecycle::Prepared prepared);
  void on(lifecycle::StopSignal stop);
  void on(lifecycle::UserSignal user);
  void on(lifecycle::WorkerFailed failed);
  void on(lifecycle::WorkerFinished finished);
  void on(lifecycle::WorkerChanged changed);
  void on(lifecycle::Examined& examined);
  void on(lifecycle::Tick /*tick*/) {}
  void on(protocol::Posting& posting);
  void on(protocol::Lookup& lookup);
  void on(protocol::Conclusion& conclusion);
  void on(lifecycle::Observed& observed);
  void on(protocol::Assignment& assignment);
  void on(protocol::Notice& notice);
  void on(protocol::Start start);
  void raise_alarm(bool settle);
  void gather(bool settle);
  void check_deadlines();

  // The server connection and its loss: in lifecycle_link.cpp.
  void on(lifecycle::Connected& connected);
  void on(lifecycle::Disconnected& disconnected);
  void on(protocol::Waiting& waiting);
  void repeat_state();
  void set_status(std::string status);
  void say_status(lifecycle::phase::Joining& joining);
  TimePoint join_deadline() const;
  TimePoint server_lost_at() const;
  TimePoint silence_warning_at() const;
  TimePoint finish_alone_at() const;
  void check_server();
  void on_server_lost();
  void give_up_joining();
  Verdict judge_alone(NodeEvidence::Status server_status, std::string how) const;
  void conclude_alone(Verdict verdict, bool server_may_return);
  Verdict measured(Verdict verdict) const;

  // Replacing the server, and leaving a job that goes on: in lifecycle_takeover.cpp.
  void on(protocol::Roster& roster);
  void on(protocol::Resigned& resigned);
  void on(protocol::Referral& referral);
  void on(const lifecycle::Canvassed& canvassed);
  void on(lifecycle::Answered& answered);
  void on(const lifecycle::SeenToEnd& word);
  void on(const lifecycle::SchedulerAnswered& answer) { succession_.on_scheduler(answer, now_); }
  void on(protocol::Drain release);
  void advance_succession();
  bool can_drain(bool is_replaced) const;
  void drain(int signal);
  TimePoint drain_deadline() const;

  // The end of an attempt: in lifecycle_ending.cpp.
  void on(lifecycle::Reprieved reprieve);
  void on(lifecycle::WorkersGone gone);
  void on(const lifecycle::Swept& swept);
  void on(lifecycle::Renewed& renewed);
  void on(protocol::Restart& restart);
  void on(protocol::ShutdownFailures& failures);
  void announce(const protocol::Restart& restart);
  void conclude(Verdict verdict);
  void ask_to_end(int signal, bool after_failure);
  void check_teardown();
  void check_grace(lifecycle::phase::Ending& ending);
  TimePoint* teardown_deadline();
  void sweep(Duration linger);
  void finish();

  void send(protocol::Message message);
  void send_cleared() {
    send(protocol::Cleared{join_.contact.store_port, join_.contact.probe_port, join_.unfit});
  }
  void say(NodeEvent event, lifecycle::Say::Topic topic = {}) {
    actions_.emplace_back(lifecycle::Say{std::move(event), topic});
  }
  bool is_due(TimePoint& deadline) const;
  bool has_started() const { return !join_.run.empty(); }
  // Null in any other phase.
  template <class Phase>
  Phase* in() {
    return std::get_if<Phase>(&phase_);
  }
  template <class Phase>
  bool is_in() const {
    return std::holds_alternative<Phase>(phase_);
  }
  bool is_joining() const { return is_in<lifecycle::phase::Joining>(); }
  bool is_supervising() const { return is_in<lifecycle::phase::Supervising>(); }
  bool is_running() const { return is_supervising() && !attempt_.has_failed; }
  bool is_gathering() const { return is_supervising() && attempt_.has_failed; }
  // A running job survives a standalone server's outage, however long.
  bool outlives_server() const { return has_started() && !server_.node; }

  protocol::Join join_;
  Duration alarm_delay_;
  TimePoint now_;
  std::vector<lifecycle::Action> actions_;

  lifecycle::phase::Any phase_;
  Server server_;
  Succession succession_;
  TimePoint began_;                                    // start of the first attempt
  std::optional<protocol::ResumeState> resume_state_;  // absent until this node is in an attempt
  AttemptRecord attempt_;

  std::optional<StopRequest> stop_;
  std::optional<StopRequest> drain_;
  std::optional<lifecycle::Abandoned> abandoned_;
  std::optional<TimePoint> first_interrupt_;
  bool kill_requested_ = false;

  TimePoint verdict_due_ = never;  // if the server has sent no verdict by then, this node decides
  // The verdict reached locally while the server was unreachable. Dropped if the server returns.
  std::optional<Verdict> own_verdict_;
  std::optional<Verdict> verdict_;
  bool verdict_is_shared_ = false;
};

}  // namespace ddprun
