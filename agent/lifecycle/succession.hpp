#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "agent/lifecycle/events.hpp"
#include "rendezvous/coordinator/quorum.hpp"

namespace ddprun {

// A node's side of a takeover: keeps the roster, looks for the server when the link to it is lost,
// and votes for a new one. The election is Raft's, with a trial round so that a node that is merely
// cut off disturbs nobody. Does no I/O and reads no clock.
class Succession {
 public:
  Succession(std::string own_id, Duration lease) : id_(std::move(own_id)), lease_(lease) {}

  // False until the server has sent a roster, which it does only if it can be replaced.
  bool is_active() const { return roster_.has_value(); }
  bool has_other_voters() const;

  // From the link to the server.
  void on_connected(bool hosts_server, std::string dialed_address);
  void on_disconnected(TimePoint now);
  void on_heard(TimePoint now);
  // False if it is from a server that this node has voted to replace.
  bool on_roster(protocol::Roster roster, TimePoint now);
  void on_inquiry(const protocol::Voter& voter);
  void on_departed(const std::string& id) { departures_.ended.insert(id); }
  void resign();

  // From elsewhere.
  protocol::Ballot on_canvass(const protocol::Canvass& canvass, TimePoint now);
  // These return a voter's id if this node's server should be told that it has ended.
  std::optional<std::string> on_answer(lifecycle::Answered answer, TimePoint now);
  std::optional<std::string> on_word(const lifecycle::SeenToEnd& word);
  void on_scheduler(const lifecycle::SchedulerAnswered& answer, TimePoint now);
  // This process was kept from running, so the job may have gone on without it.
  void on_absence(TimePoint now) { woke_at_ = now; }

  // The node is leaving, and so will not serve. With a verdict it no longer votes either.
  void decline_to_serve() { may_serve_ = false; }
  void retire() { may_serve_ = may_vote_ = false; }

  // Call after every event.
  std::vector<lifecycle::Action> advance(TimePoint now);
  TimePoint next_wake() const;

 private:
  using Purpose = protocol::Canvass::Purpose;

  // Exists while the node has no server.
  struct Search {
    TimePoint next_round;
    Duration pause{};
    TimePoint server_lost_at;  // until then the server may yet answer, and nobody gets a vote
    TimePoint stands_from;     // another candidate has this long to win
    TimePoint next_decision = never;
    std::optional<TimePoint> candidate_until;
    std::set<std::string> backers;  // in the trial, or in the vote
    std::size_t turn = 0;
    int questions = 0;  // to the scheduler
    TimePoint next_question;
  };

  void adopt(protocol::Roster roster, TimePoint now);
  protocol::Roster aged_roster(TimePoint now) const;
  void learn_term(int term);
  bool would_back(const protocol::Canvass& canvass, TimePoint now) const;
  void on_ballot(const protocol::Voter& voter, protocol::Ballot ballot, TimePoint now);
  void follow(const protocol::Voter& server);
  void call(protocol::Voter voter, Purpose purpose);
  void call_all(Purpose purpose, bool even_if_calling);
  void search_on(Search& search, TimePoint now);
  void consider_standing(Search& search, TimePoint now);
  void ask_scheduler(Search& search, TimePoint now);
  bool has_majority(const Search& search, const Departures& departures) const;
  Duration head_start_of_others() const;
  bool has_lapsed(TimePoint now) const { return lapsed_at_ || now - last_heard_ > lease_; }
  bool may_stand(TimePoint now) const {
    return may_serve_ && roster_ && is_voter(*roster_, id_) && !has_lapsed(now);
  }

  std::string id_;
  Duration lease_;  // after this long without a server, the server may have given its vote away
  std::optional<protocol::Roster> roster_;
  TimePoint roster_at_;
  Departures departures_;
  int term_ = 0;
  std::string voted_for_;  // in that term

  bool is_server_ = false;
  std::optional<Search> search_;
  TimePoint last_search_;
  std::multiset<std::string> calling_;
  std::string dialed_address_;  // at which the roster's server was last reached
  TimePoint last_heard_;
  std::optional<TimePoint> woke_at_;
  std::optional<TimePoint> lapsed_at_;
  bool may_serve_ = true;
  bool may_vote_ = true;
  std::vector<lifecycle::Action> actions_;
};

}  // namespace ddprun
