#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rendezvous/client/peer_call.hpp"

namespace ddprun {

// Keeps calling a job's endpoint for a server that has taken over elsewhere. An agent that is
// started there then joins the running job, and does not begin another.
class Herald {
 public:
  // `addresses` are the endpoint's, as last resolved. `own` is this node's join.
  Herald(net::EventLoop& loop, const RendezvousConfig& plan, std::vector<std::string> addresses,
         const protocol::Join& own);

 private:
  void call();
  void resolve();

  net::EventLoop& loop_;
  const RendezvousConfig& plan_;
  std::vector<std::string> addresses_;
  protocol::Join join_;
  TimePoint signed_at_;
  std::optional<PeerCall> call_;
  net::Timer pause_;
  net::Timer next_look_up_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
