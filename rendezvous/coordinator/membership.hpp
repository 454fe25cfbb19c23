#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "rendezvous/coordinator/events.hpp"

namespace ddprun {

// A node that a job has admitted, whether it runs workers or waits as a spare.
struct Member : JoiningNode {
  // The node's part in the attempt that runs.
  struct Part {
    bool is_newcomer = false;  // it was not in the attempt before
    bool is_absent = false;    // a placeholder for a node that has not come back to a new server
    bool is_ready = false;
    std::set<int> finished_ranks;
    std::vector<WorkerReport> logged;  // the last errors that those ranks printed
    bool owes_shutdown_report = false;
  };

  bool has_finished() const {
    return is_running && std::ssize(part.finished_ranks) == assignment.workers;
  }
  // Why the node is set aside; empty if it is not.
  const std::string& objection() const { return join.unfit.empty() ? suspicion : join.unfit; }
  TimePoint join_deadline() const { return joined_at + join.terms.timeouts.join - join.waited; }

  // Only Membership changes these three, because it keeps count of them.
  std::optional<LinkId> link;
  bool gone = false;  // lost, or said goodbye
  // The order to end an attempt, until the node confirms that its workers are gone.
  std::shared_ptr<const protocol::Restart> clearing;

  TimePoint last_heard;  // or when its link closed
  TimePoint joined_at;
  bool warned_of_silence = false;
  bool is_latecomer = false;      // it joined after the job had started
  std::string lasting_suspicion;  // a reason to set it aside that later attempts do not undo
  std::optional<int> drain;       // the signal on which the node leaves the job
  bool is_released = false;       // it has been told that it may go

  bool is_running = false;
  protocol::Assignment assignment;
  Part part;
};

// A job's nodes, by their tokens and by their connections. A member never moves in memory.
class Membership {
 public:
  Member& add(JoiningNode node, LinkId link, TimePoint now);
  // The member must be detached first.
  void remove(Member& member);
  // Null if there is none.
  Member* find(const std::string& token);
  Member* find(LinkId link);

  void attach(Member& member, LinkId link, TimePoint now);
  void detach(Member& member);
  void mark_gone(Member& member);
  // Pass null once the node has confirmed that its workers are gone.
  void set_clearing(Member& member, std::shared_ptr<const protocol::Restart> order);

  bool empty() const { return by_token_.empty(); }
  std::size_t size() const { return by_token_.size(); }
  bool are_all_gone() const { return present_ == 0; }
  bool are_all_linked() const { return by_link_.size() == by_token_.size(); }
  // Rises whenever a member comes, goes, or gains or loses its link.
  std::uint64_t revision() const { return revision_; }
  bool is_any_clearing() const { return clearing_ > 0; }

  // Pairs of a token and its member.
  auto begin() { return by_token_.begin(); }
  auto end() { return by_token_.end(); }
  auto begin() const { return by_token_.begin(); }
  auto end() const { return by_token_.end(); }

 private:
  std::map<std::string, Member> by_token_;
  std::unordered_map<LinkId, Member*> by_link_;
  std::uint64_t arrivals_ = 0;
  std::uint64_t revision_ = 0;
  int present_ = 0;
  int clearing_ = 0;
};

}  // namespace ddprun
