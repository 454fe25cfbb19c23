#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "rendezvous/coordinator/applicant.hpp"
#include "rendezvous/coordinator/board.hpp"
#include "rendezvous/coordinator/inquest.hpp"
#include "rendezvous/coordinator/lobby.hpp"
#include "rendezvous/stall/stall_desk.hpp"
#include "rendezvous/stall/stragglers.hpp"

namespace ddprun {

using LinkId = std::uint64_t;

namespace coordinator {

struct Received {
  LinkId link = 0;
  LinkAddresses addresses;
  protocol::Envelope envelope;
};
struct ForeignJoin {  // in a protocol version that cannot be read
  LinkId link = 0;
  std::string address;
  int version = 0;
};
struct Closed {
  LinkId link = 0;
};
struct Tick {};
using Event = std::variant<Received, ForeignJoin, Closed, Tick>;

struct Send {
  std::vector<LinkId> links;
  protocol::Message message;
  std::string job_id;  // these two are filled in by the hub
  int attempt = 0;
};
struct Close {  // after what was sent on it has gone out
  LinkId link = 0;
};
using Action = std::variant<Send, Close>;

}  // namespace coordinator

// One job, as the rendezvous server sees it: assembling, running, under inquest, or ended. It does
// no I/O and reads no clock.
class Coordinator {
 public:
  explicit Coordinator(std::string job_id, bool stands_alone = false)
      : job_id_(std::move(job_id)), stands_alone_(stands_alone) {}

  std::vector<coordinator::Action> step(coordinator::Event event, TimePoint now);

  // When it wants a Tick.
  TimePoint next_wake() const;

  bool has_ended() const { return verdict_.has_value(); }

  // The job has ended, and nobody who could still ask for the verdict is left.
  bool is_done() const { return done_; }

  // Nobody is waiting for it to start.
  bool is_deserted() const { return is_assembling() && members_.empty(); }
  bool is_over() const { return verdict_ && !nodes_.empty(); }
  const std::optional<Verdict>& verdict() const { return verdict_; }
  // Empty until it starts.
  const std::string& run() const { return run_; }

  const std::string& job_id() const { return job_id_; }
  int attempt() const { return attempt_; }

 private:
  struct Member : Applicant {
    std::optional<LinkId> link;
    TimePoint last_heard;  // or when its link closed
    TimePoint joined_at;
    bool is_absent = false;  // it stands for a node that has not come back to a restarted server
    bool is_ready = false;
    bool warned_of_silence = false;
    bool gone = false;  // lost, or said goodbye
    protocol::Assignment assignment;
    std::set<int> finished_ranks;

    bool has_finished() const {
      return !is_absent && std::ssize(finished_ranks) == assignment.workers;
    }
  };

  // Assembling: in coordinator_joining.cpp.
  void on_join(coordinator::Received& received, protocol::Join& join);
  void on_rival(LinkId link, const protocol::Join& join, bool is_another_node);
  void admit(LinkId link, Applicant applicant);
  void rebind(Member& member, LinkId link);
  void refuse(LinkId link, const Cause& cause);
  void refuse_stranger(LinkId link, const Cause& cause);
  void withdraw(Member& member);
  void tend_lobby();
  void start();
  void on_ready(Member& member);

  // Only for a server that stands alone: in coordinator_resuming.cpp.
  bool can_resume(const protocol::Join& join) const;
  void resume(LinkId link, Applicant applicant);
  bool hears_nobody() const;
  void forget_job();
  void stop_waiting_for_absent();

  // Stalls: in coordinator_watching.cpp.
  std::vector<NodeFile> node_files() const;
  void on_progress(const Member& member, protocol::Message& message);
  void tend_desk();
  void note_outlasting_ranks();

  void end_if_finished();
  void on_message(Member& member, protocol::Message& message);
  void on_finished(Member& member, const std::vector<int>& ranks);
  void on_relay(const Member& member, int signal);
  void on_closed(LinkId link);
  void check_members();
  void check_silence(Member& member);
  void lose(Member& member, const std::string& how);
  void forgive(Duration absence);

  Inquest& open_inquest(bool settle);
  protocol::Gather gather_message(const Inquest& inquest) const;
  void end(Verdict verdict);

  void send(const Member& member, protocol::Message message);
  void broadcast(protocol::Message message);
  void deliver(const std::vector<Board::Reply>& replies);
  void unlink(Member& member);
  void check_by(TimePoint deadline) { next_check_ = std::min(next_check_, deadline); }
  bool is_assembling() const { return nodes_.empty() && !verdict_; }

  std::string job_id_;
  bool stands_alone_;
  std::string run_;
  int attempt_ = 0;
  TimePoint now_;
  std::vector<coordinator::Action> actions_;
  TimePoint next_check_ = never;

  std::map<std::string, Member> members_;  // by token
  std::unordered_map<LinkId, Member*> links_;
  int present_ = 0;  // members that are not gone

  Lobby lobby_;
  int expected_nodes_ = 0;
  std::string announced_status_;
  TimePoint last_call_ = never;
  std::optional<Cause> stranger_;
  TimePoint stranger_deadline_ = never;

  std::vector<Member*> nodes_;  // by node rank, once the job has started
  TimePoint started_at_;
  std::deque<Member> stand_ins_;
  int absent_nodes_ = 0;
  TimePoint absent_until_ = never;
  int ready_nodes_ = 0;
  int finished_nodes_ = 0;
  TimePoint outlasting_notice_ = never;
  bool any_rank_finished_ = false;
  Board board_;
  struct RelayRound {
    TimePoint began;
    std::set<int> senders;
  };
  std::map<int, RelayRound> relays_;  // by signal

  std::optional<StallDesk> desk_;
  std::optional<Stragglers> stragglers_;
  std::optional<Inquest> inquest_;
  bool settling_ = false;

  std::optional<Verdict> verdict_;
  TimePoint latecomers_until_;
  TimePoint leave_by_ = never;
  bool done_ = false;
};

}  // namespace ddprun
