#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "rendezvous/analysis/time_account.hpp"
#include "rendezvous/base/time.hpp"
#include "rendezvous/coordinator/access_control.hpp"
#include "rendezvous/coordinator/events.hpp"
#include "rendezvous/coordinator/join_log.hpp"
#include "rendezvous/coordinator/membership.hpp"
#include "rendezvous/coordinator/node_pool.hpp"
#include "rendezvous/coordinator/recovery.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace ddprun::coordinator {

// What a job keeps in every phase, and the actions that the current step has produced.
struct JobState {
  bool has_started() const { return !run.empty(); }
  bool may_restart() const { return recovery.may_restart(); }

  void send(const Member& member, protocol::Message message);
  void broadcast(protocol::Message message);
  // An event goes to every node, or only to those that keep the job's history.
  void announce(JobEvent event);
  void record(JobEvent event);
  std::int64_t wall_clock_at(TimePoint time) const {
    return wall_epoch + time.time_since_epoch() / 1ms;
  }
  void close(LinkId link) { actions.emplace_back(Close{link}); }
  void log(std::string text) { actions.emplace_back(Log{std::move(text)}); }
  void log_arrivals();
  // Asks for the job's deadlines to be checked no later than this.
  void check_by(TimePoint deadline) { next_check = std::min(next_check, deadline); }

  Member& enrol(LinkId link, JoiningNode joiner);
  void unlink(Member& member);
  void withdraw(Member& member);
  // Puts the node in the pool of candidates, or takes it out, by its failures so far.
  void reassess(Member& member);
  void say_if_set_aside(const Member& member);
  void choose_console_lead();

  // The status of a node that has no part in the current attempt.
  protocol::Waiting status_of_spare(const Member& member) const;
  // Arrivals are announced in batches, so that their cost does not grow with the square of the job.
  Duration announcement_delay() const;

  std::string id;
  bool stands_alone = false;  // the server is not part of an agent
  TimePoint pause_until;      // no attempt starts before then
  TimePoint now;
  std::vector<Action> actions;
  TimePoint next_check = never;

  Membership members;
  NodePool pool;
  AccessControl access;
  JoinLog join_log;
  int expected_nodes = 0;
  std::optional<Cause> last_refusal;
  std::string console_lead;  // the token of the node that prints what concerns the whole job

  std::string run;  // empty until the first attempt
  TimePoint started_at;
  std::int64_t wall_epoch = 0;  // the wall clock of the first node, at this server's time zero
  TimeAccount time_account;
  std::optional<protocol::Peer> server_node;
  Recovery recovery;
  TimePoint absent_until = never;  // how long a new server waits for the job's nodes to come back
  std::vector<MissingOutput> missing;
  bool awaits_late_spare = false;  // a node was unfit for the first attempt
  bool is_server_leaving = false;  // its node is being drained

  // Of the latest attempt.
  int attempt = 0;
  std::vector<std::string> keepers;  // the tokens of the nodes that keep the history
  int node_count = 0;
  int world_size = 0;
  std::vector<std::string> warnings;
};

// A phase returns one of these, and the Coordinator changes phase.
struct StartAttempt {};
struct EndAttempt {
  protocol::Restart order;
  Duration pause{};
};
struct EndJob {
  Verdict verdict;
};
using Transition = std::optional<std::variant<StartAttempt, EndAttempt, EndJob>>;

inline EndJob end_for(Cause cause) { return {{.causes = {std::move(cause)}}}; }

}  // namespace ddprun::coordinator
