#pragma once

#include <algorithm>
#include <deque>
#include <string>
#include <vector>

#include "rendezvous/protocol/messages.hpp"

namespace ddprun {

// A job's budget and history, and from them whether it goes on after a failure.
class Recovery {
 public:
  // What a failure's verdict does not say.
  struct Circumstances {
    bool lost_a_node = false;
    bool has_barred_culprit = false;  // a node that had just joined, and could not start workers
    std::string culprit;              // the identity of the one node on which it failed
  };

  struct Sequel {
    bool goes_on = false;
    std::string text;  // the plan, or why there is none
    Duration pause{};
  };

  Recovery() = default;
  explicit Recovery(const protocol::Join& any_node)
      : nodes_(any_node.nodes), policy_(any_node.policy) {}

  Sequel after_failure(int attempt, const Verdict& verdict, const Circumstances& circumstances);
  void after_growth(int attempt, const Verdict& verdict);

  // What a node remembers, for a server that does not.
  void learn(const protocol::Standing& standing);

  // Why this node had better be left out; empty if nothing speaks against it.
  std::string suspicion_of(const std::string& identity) const;
  bool is_forgotten(const std::string& identity) const {
    return std::ranges::count(culprits_, identity) == 0;
  }

  bool may_restart() const { return protocol::may_restart(nodes_, policy_); }
  protocol::NodeRange nodes() const { return nodes_; }
  int restarts() const { return restarts_; }
  const std::vector<PastAttempt>& earlier() const { return earlier_; }

 private:
  std::string objection(int attempt, const Verdict& verdict, bool has_barred_culprit) const;
  void count_streak(const Verdict& verdict);

  protocol::NodeRange nodes_;
  protocol::RestartPolicy policy_;
  int restarts_ = 0;
  std::vector<PastAttempt> earlier_;
  std::deque<std::string> culprits_;  // of the latest failures
  int streak_ = 0;                    // of immediate failures of one sort
  std::pair<CauseKind, int> last_sort_;
};

}  // namespace ddprun
