#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/lifecycle/events.hpp"
#include "rendezvous/verdict/case_file.hpp"

namespace ddprun {

// One agent, from joining to its exit. It does no I/O and reads no clock.
//
//   joining -> running -> gathering -> ending -> sweeping -> finished
//
// A verdict leads from any of the first three to the end. It comes from the server, or is reached
// here when the server cannot be.
class Lifecycle {
 public:
  // `server_name` completes "waiting for ...".
  // A failure that a scheduler's signal could explain raises no alarm for `alarm_delay`, in case
  // that signal is about to reach ddprun too.
  Lifecycle(protocol::Join join, std::string server_name, TimePoint now, Duration alarm_delay = {});

  std::vector<lifecycle::Action> step(lifecycle::Event event, TimePoint now);

  // When it wants a Tick.
  TimePoint next_wake() const;

 private:
  enum class Phase { joining, running, gathering, ending, sweeping, finished };

  void on(lifecycle::Connected& connected);
  void on(lifecycle::Disconnected& disconnected);
  void on(lifecycle::Received& received);
  void on(lifecycle::Faulted& faulted);
  void on(lifecycle::Prepared prepared);
  void on(lifecycle::StopSignal stop);
  void on(lifecycle::UserSignal user);
  void on(lifecycle::WorkerFailed failed);
  void on(lifecycle::WorkerFinished finished);
  void on(lifecycle::WorkerChanged changed);
  void on(lifecycle::Examined& examined);
  void on(lifecycle::WorkersGone gone);
  void on(const lifecycle::Swept& swept);
  void on(lifecycle::Tick /*tick*/) {}
  void on(protocol::Posting& posting);
  void on(protocol::Lookup& lookup);
  void on(protocol::Conclusion& conclusion);
  void on(lifecycle::Observed& observed);
  void on(protocol::Notice& notice);

  void prepare(protocol::Assignment assignment);
  void raise_alarm(bool settle);
  void gather(bool settle);
  void repeat_state();
  void set_status(std::string status);

  void check_deadlines();
  void give_up_joining();
  void decide_alone(NodeFile::Status server_status, std::string how);
  TimePoint join_deadline() const;
  TimePoint server_lost_at() const;
  TimePoint silence_warning_at() const;
  TimePoint finish_alone_at() const;
  void check_server();

  void conclude_alone(Verdict verdict);
  void conclude(Verdict verdict);
  void sweep(Duration linger);
  void finish();

  void send(protocol::Message message);
  void say(std::string text, lifecycle::Say::Topic topic = {}) {
    actions_.emplace_back(lifecycle::Say{std::move(text), topic});
  }
  // A server that stands alone may be away for any time.
  bool outlives_server() const { return is_supervising() && !assignment_.server_node; }
  bool is_supervising() const { return phase_ == Phase::running || phase_ == Phase::gathering; }

  protocol::Join join_;
  std::string server_name_;
  Phase phase_ = Phase::joining;
  TimePoint now_;
  TimePoint began_;  // joining, and later running
  std::vector<lifecycle::Action> actions_;

  bool connected_ = false;
  TimePoint connected_at_;
  TimePoint last_heard_;         // or when the link closed
  bool link_is_proven_ = false;  // the server has spoken on this link
  bool warned_of_silence_ = false;
  std::string link_trouble_ = "no answer";
  TimePoint next_heartbeat_ = never;

  std::string status_;
  TimePoint next_status_ = never;
  TimePoint last_status_;

  protocol::Assignment assignment_;
  bool awaits_start_ = false;
  std::vector<protocol::Posting> postings_;
  std::set<protocol::Lookup> open_lookups_;
  std::vector<int> finished_ranks_;
  TimePoint report_finished_ = never;
  TimePoint all_finished_at_ = never;

  Duration alarm_delay_;
  TimePoint delayed_alarm_ = never;
  bool settling_ = false;
  std::optional<std::vector<WorkerReport>> evidence_;
  TimePoint examined_at_;
  std::optional<StopRequest> stop_;
  std::optional<TimePoint> first_interrupt_;
  bool kill_requested_ = false;
  std::optional<Cause> fault_;
  TimePoint verdict_due_ = never;

  Verdict verdict_;
  bool verdict_is_shared_ = false;
  Duration grace_{};
  TimePoint phase_deadline_ = never;
  TimePoint explain_wait_ = never;
};

}  // namespace ddprun
