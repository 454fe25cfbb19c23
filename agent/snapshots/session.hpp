#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/snapshots/leader_host.hpp"
#include "agent/snapshots/node_state.hpp"
#include "agent/snapshots/rank_link.hpp"
#include "agent/snapshots/transfers.hpp"

namespace ddprun::snapshots {

// One node's part in one attempt's snapshots: it serves its ranks, and follows the leader. It is
// made when the first rank connects.
class Session {
 public:
  Session(NodeState& node, protocol::Assignment assignment);

  void admit(UniqueFd socket);
  void deliver(const protocol::Posting& posting);

  // Has all ranks take a snapshot at one step and wait there. Calls back once it is whole, or
  // cannot be; the ranks go on after that.
  void save_and_stop(net::Callback callback);
  void release_ranks() { set_stop(Page::released); }

  std::int64_t furthest_step() const;
  // For a job that has succeeded, whose ranks must then have come equally far.
  void compare_last_steps() const;

 private:
  struct Rank {
    RankLink* link = nullptr;
    Origin origin;
    std::optional<int> wanted;  // the piece that it waits for
    std::int64_t reserved = 0;
    bool is_last = false;       // what it has reserved
    int undigested = 0;         // of its commits
    bool is_finishing = false;  // it waits for those
    bool is_done = false;       // it will commit no more
  };

  // The step that is being taken here. There is one at a time, which bounds memory.
  struct Candidate {
    std::int64_t step = 0;
    int pieces = 0;
    std::int64_t interval = 1;
  };

  // Meeting and resuming: in session.cpp.
  void join(const Invitation& invitation);
  void call_leader(const net::Endpoint& endpoint);
  void follow(std::unique_ptr<PeerLink> link);
  void send_inventory(DiskWorker::Survey survey);
  void explain_wait();
  void on_message(RankLink& link, with_rank::Message message);
  void on_closed(const RankLink& link);
  void on_hello(RankLink& link, with_rank::Hello hello);
  void start(int rank);
  void lend_piece(Rank& rank) const;
  void on(int number, Rank& rank, with_rank::Read read);
  void on(int number, Rank& rank, const with_rank::Refuse& refusal);
  void on(const SendPiece& order);
  void deliver_piece(const SendPiece& order, const Piece& piece);
  void on(Arrived arrived);
  void on(const Begin& begin);
  void secure(const Id& resumed);
  void announce(const Begin& begin) const;
  void refuse(const std::string& problem, const std::string& advice);

  // Taking snapshots, and stopping: in session_taking.cpp.
  void on(int number, Rank& rank, with_rank::Reserve reserve);
  void on(int number, Rank& rank, with_rank::Commit commit);
  void on(int number, Rank& rank, const with_rank::Decline& decline);
  void on(int number, Rank& rank, with_rank::Finish finish);
  void on(int number, Rank& rank, with_rank::Leave leave);
  bool takes(const Rank& rank, std::int64_t step);
  void report(Counted counted);
  void on(const Unequal& unequal);
  void keep_last(const Manifest& manifest, std::vector<Part> parts);
  void end_stop_if_done();
  void on_digested(const Manifest& manifest, std::vector<Part> parts, std::int64_t interval);
  void on_copied(Holds holds, const std::optional<Receipt>& receipt);
  void give_up(std::int64_t step, const std::string& kind, const std::string& why);
  void raise_floor(std::int64_t step);
  void on(Floor floor);
  void on(const Safe& safe);
  void on(const Sealed& sealed);
  void on(StopAt stop);
  void on(Disband disband);
  void watch_candidate();
  void end_stop();
  void set_stop(std::int64_t value);
  void set_schedule();

  void tell_leader(const Message& message) {
    if (leader_link_) leader_link_->send(message);
  }
  bool is_own(int rank) const {
    return rank >= place_.first_rank && rank < place_.first_rank + place_.workers;
  }
  // A rank that has no whole state at the agreed step takes the next that does.
  bool is_for_stop(std::int64_t step) const { return stop_ > 0 && step >= stop_; }
  Id id_of(std::int64_t step) const {
    return {begin_.generation.generation, step, begin_.generation.tag};
  }
  bool is_last(const Id& id) const { return id == as_last(id_of(id.step)); }
  std::vector<Piece> own_pieces(const Id& id) const;

  NodeState& node_;
  protocol::Assignment place_;
  Credentials credentials_;
  std::optional<LeaderHost> leader_;
  std::optional<PeerPort> port_;
  std::optional<PeerCall> call_;
  std::unique_ptr<PeerLink> leader_link_;
  Transfers transfers_;
  std::list<RankLink> links_;
  std::map<int, Rank> ranks_;

  bool has_begun_ = false;
  bool is_disbanded_ = false;
  Begin begin_;

  std::optional<Candidate> candidate_;
  Counted counted_;        // what the leader was last told
  std::int64_t base_ = 0;  // the step of the newest whole snapshot
  std::int64_t floor_ = 0;
  std::int64_t last_skipped_ = 0;
  std::int64_t backoff_ = 1;  // multiplies the interval while snapshots fail here
  int failed_copies_ = 0;

  std::int64_t stop_ = 0;  // as in Page
  net::Callback on_stopped_;

  std::list<net::Timer> retries_;
  net::Timer slow_start_;
  net::Timer candidate_watch_;
  net::Timer stop_timer_;
  net::Timer stop_deadline_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun::snapshots
