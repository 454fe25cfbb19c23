#pragma once

#include <functional>
#include <list>
#include <memory>

#include "agent/tether/messages.hpp"
#include "rendezvous/net/sockets.hpp"

namespace ddprun {

// The beginning of the socket's name for each of this user's agents that no daemon started.
std::string own_jobs_prefix();

// Where `ddprun ps`, `status` and `stop` reach an agent, themselves or through its daemon.
class ControlSocket {
 public:
  struct Handlers {
    std::function<tether::NodeStatus()> describe;
    std::function<void(tether::Message&)> obey;
  };

  ControlSocket(std::unique_ptr<net::Listener> listener, Handlers handlers);

 private:
  struct Caller {
    std::unique_ptr<net::Stream> stream;
    tether::Reader reader;
  };

  void on_data(std::list<Caller>::iterator caller, std::string_view bytes);

  std::unique_ptr<net::Listener> listener_;
  Handlers handlers_;
  std::list<Caller> callers_;
};

// Null if the agent is gone, or is another user's.
std::unique_ptr<net::Stream> tell_agent(net::EventLoop& loop, const std::string& socket_name,
                                        const tether::Message& message);

}  // namespace ddprun
