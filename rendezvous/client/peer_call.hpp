#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/client/rendezvous_config.hpp"
#include "rendezvous/client/server_link.hpp"

namespace ddprun {

// One message to another agent's port and its answer, on a connection of their own. Destroying the
// call gives up.
class PeerCall {
 public:
  // Gets nothing if there was no answer in time. May destroy the call.
  using Done = std::function<void(std::optional<protocol::Message>)>;

  PeerCall(net::EventLoop& loop, const RendezvousConfig& plan,
           const std::vector<std::string>& addresses, int port, protocol::Message message,
           Done done);

 private:
  void finish(std::optional<protocol::Message> answer);

  Done done_;
  std::unique_ptr<net::Dial> dial_;
  std::unique_ptr<ServerLink> link_;
  net::Timer deadline_;
};

}  // namespace ddprun
