#pragma once

#include <functional>
#include <string>

#include "agent/config/agent_config.hpp"
#include "agent/lifecycle/events.hpp"
#include "agent/network/node_ports.hpp"
#include "agent/output/console.hpp"
#include "rendezvous/client/rendezvous_client.hpp"

namespace ddprun {

// Completes "waiting for ...".
std::string server_name(const AgentConfig& config);

// Stands between an agent's Lifecycle and its RendezvousClient: turns what arrives into events, and
// carries out the actions that concern the server or its replacement.
class ServerConnection {
 public:
  using Emit = std::function<void(lifecycle::Event)>;

  // `ports` is not used before the client is opened.
  ServerConnection(net::EventLoop& loop, const AgentConfig& config, Console& console,
                   RejectionLog& rejections, const NodePorts& ports, Emit emit);

  RendezvousClient& client() { return client_; }

  void carry_out(lifecycle::Send& send);
  void carry_out(lifecycle::Redial /*redial*/) { client_.redial(); }
  void carry_out(const lifecycle::Call& call) { client_.call(call.voter, call.canvass); }
  void carry_out(const protocol::Ballot& ballot) { client_.answer(ballot); }
  void carry_out(const lifecycle::Follow& follow) { client_.follow({follow.address, follow.port}); }
  void carry_out(lifecycle::Resign /*resign*/) { client_.resign(); }
  void carry_out(const lifecycle::TakeOver& takeover);
  void carry_out(lifecycle::Voting voting);
  void carry_out(const lifecycle::AskScheduler& question);

 private:
  RendezvousClient::Handlers handlers();
  void tell_launcher_of_server();

  net::EventLoop& loop_;
  const AgentConfig& config_;
  Console& console_;
  const NodePorts& ports_;
  Emit emit_;
  RendezvousClient client_;
  std::string own_id_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
