#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/coordinator/job_state.hpp"
#include "rendezvous/coordinator/quorum.hpp"

namespace ddprun::coordinator {

// The embedded server's side of a takeover. Chooses the job's voters, keeps their rosters up to
// date, and says whether enough of them stand behind this server for it to go on. Is inactive, and
// then allows everything, in a job that cannot restart and at a standalone server.
class Electorate {
 public:
  explicit Electorate(JobState& job) : job_(job) {}

  // For a server that was elected.
  void inherit(const Inheritance& inheritance);

  // A node has joined, or has come back on a new connection.
  void greet(const Member& member);
  void on_recorded(const Member& member, protocol::Epoch epoch);
  void on_departed(const Member& witness, const std::string& id);
  void on_goodbye(const Member& member);
  // Sends what has changed. Call at the end of each step.
  void advance();

  // Whether the voters have recorded that the next attempt begins. Asks them if they have not.
  bool clears_attempt();
  // An attempt has begun or ended.
  void note_progress(bool is_beginning);

  const std::string& own_id() const { return own_id_; }
  bool is_active() const { return roster_.has_value(); }
  // Whether a majority has accepted this server, and so no older one can go on.
  bool is_established() const { return is_established_; }
  // Whether an elected server need wait for nobody else. It cannot know of nodes that do not vote.
  bool has_all_returned() const;
  // Whether the voters know who they are, as far as they can.
  bool is_settled() const;
  // Set once so many voters are lost that they could elect another server.
  std::optional<Cause> why_outvoted() const;
  // Whether a node that stays could take over.
  bool has_successor() const;

 private:
  struct Seat {
    std::string token;
    std::optional<protocol::Epoch> recorded;
    Duration lease{};  // for how long it votes without a server
    TimePoint missed_since = never;
  };

  bool has_changed() const;
  const Member* member_of(const std::string& id) const;
  bool is_present(const std::string& id) const;
  bool may_yet_come(const std::string& id) const;
  Agrees has_recorded(protocol::Epoch epoch) const;
  protocol::Voter describe(const Member& member) const;
  void begin();
  void review(protocol::Roster& roster);
  std::vector<protocol::Voter> choose_voters() const;
  void change_voters(protocol::Roster& roster);
  void publish(protocol::Roster& roster, bool to_all);
  protocol::Roster current(protocol::Roster roster, std::size_t earlier_attempts) const;
  void inquire(const protocol::Roster& roster);
  void ask_about(const protocol::Voter& voter);
  bool has_lapsed(const std::string& id);

  JobState& job_;
  std::optional<protocol::Roster> roster_;
  bool is_established_ = true;
  bool was_full_ = false;   // the old server may have had nodes that did not vote
  bool may_begin_ = false;  // the server's own node has joined, and can vote
  std::string own_id_;
  std::string old_server_;             // the id of the one that this server replaces
  std::string outward_address_;        // of the server's machine, as another machine reaches it
  std::map<std::string, Seat> seats_;  // by id, for every member that can vote
  Departures departures_;
  std::vector<std::string> ungreeted_;  // the ids of members that are owed the roster
  protocol::Epoch last_change_;         // the roster that brought the present voters
  bool has_news_ = false;
  bool has_moved_ = false;  // the voters' addresses have changed

  int latest_attempt_ = 0;
  TimePoint attempt_began_;
  protocol::Epoch clearance_;  // the roster that announced the next attempt
  TimePoint clearance_expires_;
  TimePoint next_inquiry_ = never;

  // As they were at the last review. The revision is dropped when a voter has spoken since.
  std::optional<std::uint64_t> members_revision_;
  TimePoint absent_until_ = never;
};

}  // namespace ddprun::coordinator
