#include "rendezvous/coordinator/access_control.hpp"

#include <utility>

#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/coordinator/assignments.hpp"

namespace ddprun {

// Before the job starts, a node without proof of identity may simply not share the user's home
// directory. If the other nodes do share it, the node must at least run the same command.
std::optional<Cause> AccessControl::objection(const UserCheck& identity, const protocol::Join& join,
                                              bool is_latecomer) const {
  if (identity.refusal) return identity.refusal;
  if (user_ && identity.user && identity.user != user_) return different_user(join);
  if (identity.is_proven || identity.is_member) return std::nullopt;
  const bool is_suspect = is_latecomer || (!join.fault && !knows_program(join));
  if (is_home_shared() && is_suspect) return lacks_home_secret(join);
  if (!is_latecomer) return std::nullopt;
  return knows_program(join) ? std::nullopt : std::optional(unproven_program(join));
}

std::optional<std::string> AccessControl::admit(const JoiningNode& node) {
  if (!user_) user_ = node.identity.user;
  if (node.identity.is_proven) {
    has_proven_peer_ = has_proven_peer_ || !is_beside_server(node);
  } else if (!std::exchange(has_unproven_node_, true) && !node.identity.is_member) {
    return node.join.host +
           " cannot show that it is yours, so whoever reaches this port could join as it does; "
           "--key-file would protect the job";
  }
  return std::nullopt;
}

}  // namespace ddprun
