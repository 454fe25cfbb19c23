#pragma once

#include <string>

#include "rendezvous/protocol/framing.hpp"
#include "rendezvous/protocol/unique_fd.hpp"
#include "rendezvous/protocol/worker_messages.hpp"
#include "worker_runtime/collectives/bootstrap.hpp"
#include "worker_runtime/context/placement.hpp"

namespace ddprun::runtime {

// The worker's connection to its agent. A lone rank that has no agent has no connection.
class AgentLink : public Bootstrap {
 public:
  // Throws Error.
  AgentLink(const Placement& placement, Duration timeout);

  void post(const std::string& key, const std::string& value) override;
  std::string fetch(int rank, const std::string& key) override;

  // False if there is no agent to hear it.
  bool tell(const protocol::WorkerMessage& message) const;

 private:
  Duration timeout_;
  UniqueFd socket_;
  protocol::FrameReader frames_;
};

}  // namespace ddprun::runtime
