#pragma once

#include <optional>
#include <set>
#include <string>

#include "rendezvous/coordinator/joining_node.hpp"

namespace ddprun {

// Decides whether a node belongs to the job's user, from its own proof and from those that the
// job's other nodes have shown. docs/security.md has the rules.
class AccessControl {
 public:
  // Why the node is refused, if it is. A latecomer could replace a node of a running job.
  std::optional<Cause> objection(const UserCheck& identity, const protocol::Join& join,
                                 bool is_latecomer) const;

  // Returns a warning for the first node that is admitted without a proof.
  std::optional<std::string> admit(const JoiningNode& node);

  // The commands that the job's nodes have run, by their digests.
  void note_program(const protocol::Join& join) { programs_.insert(join.terms.program); }
  bool knows_program(const protocol::Join& join) const {
    return programs_.contains(join.terms.program);
  }

  // Whether nodes on several machines have all shown the secret in the user's home.
  bool is_home_shared() const { return has_proven_peer_ && !has_unproven_node_; }
  // For a server that takes over, and must be as strict as the old one.
  void inherit(bool was_home_shared) { has_proven_peer_ = was_home_shared; }

 private:
  std::optional<unsigned> user_;
  bool has_unproven_node_ = false;
  bool has_proven_peer_ = false;  // on another machine than the server's
  std::set<std::string> programs_;
};

}  // namespace ddprun
