#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "rendezvous/protocol/messages.hpp"

namespace ddprun {

// The two ends of an agent's connection, as the server sees them. Both are empty for the agent
// that the server is embedded in.
struct LinkAddresses {
  std::string agent;
  std::string server;
};

// What the server's side of a connection has found out about the user behind a join.
struct UserCheck {
  bool is_proven = true;         // the node runs as the job's user, or holds the job's key
  std::optional<Cause> refusal;  // set if the node is known to be someone else's
  std::optional<unsigned> user;  // at a standalone server without a key, where all are local
  bool is_member = false;        // an earlier server of this job had admitted it
};

// A node's join request, and what the server knows about the node.
struct JoiningNode {
  protocol::Join join;
  LinkAddresses addresses;
  UserCheck identity;
  std::uint64_t arrival = 0;
  std::optional<int> last_rank;  // its node rank in the latest attempt, if it took part
  std::string suspicion;         // if set, why the node is used only as a last resort
};

}  // namespace ddprun
