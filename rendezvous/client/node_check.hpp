#pragma once

#include <map>

#include "rendezvous/client/rendezvous_config.hpp"
#include "rendezvous/coordinator/joining_node.hpp"
#include "rendezvous/net/sockets.hpp"

namespace ddprun {

// The proofs of identity that a node sends to the server at the plan's endpoint.
protocol::Proofs make_proofs(const RendezvousConfig& plan, const protocol::Join& join);

// Checks, for an embedded server, that a joining node runs as the job's user. docs/security.md has
// the rules.
class NodeCheck {
 public:
  explicit NodeCheck(RendezvousConfig plan);

  UserCheck operator()(const net::Stream& link, const protocol::Join& join);

 private:
  bool has_proof(const protocol::Join& join) const;
  bool takes_free_place(const protocol::Join& join);

  RendezvousConfig plan_;
  bool slurm_vouches_;
  std::map<int, std::string> places_;  // tokens, by their place in the Slurm step
};

}  // namespace ddprun
