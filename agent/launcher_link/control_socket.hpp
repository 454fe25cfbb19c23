#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "rendezvous/net/sockets.hpp"
#include "rendezvous/protocol/inspection.hpp"
#include "rendezvous/protocol/launcher_messages.hpp"

namespace ddprun {

// The name prefix of the control sockets of this user's agents that no daemon started.
std::string own_jobs_prefix();

// The Unix socket on which `ddprun ps`, `stop`, `top` and the like reach an agent, directly or
// through its daemon.
class ControlSocket {
 public:
  struct Handlers {
    std::function<launcher_link::NodeStatus()> describe;
    std::function<void(launcher_link::Message&)> obey;
    net::Callback ask_for_stacks;              // requests a stack report, which `show` delivers
    std::function<void(inspection::Ask)> ask;  // `tell` delivers the answers
  };

  ControlSocket(net::EventLoop& loop, std::unique_ptr<net::Listener> listener, Handlers handlers);

  void tell(const inspection::Tell& tell);
  // Tells viewers that no more answers will come.
  void end_attempt();
  void show(const std::vector<std::string>& picture);

 private:
  struct Caller {
    std::unique_ptr<net::Stream> stream;
    launcher_link::Reader reader;
    bool awaits_stacks = false;
    std::uint64_t viewer = 0;  // once it has asked
    std::optional<int> debugged_rank;
  };

  void on_ask(Caller& caller, protocol::Message message);
  void hang_up(std::list<Caller>::iterator caller);
  void on_data(std::list<Caller>::iterator caller, std::string_view bytes);

  std::unique_ptr<net::Listener> listener_;
  Handlers handlers_;
  std::list<Caller> callers_;
  std::uint64_t viewers_ = 0;
  net::Timer stacks_deadline_;
};

// Connects to an agent and sends `message`. Null if the agent is gone or belongs to another user.
std::unique_ptr<net::Stream> tell_agent(net::EventLoop& loop, const std::string& socket_name,
                                        const launcher_link::Message& message);

}  // namespace ddprun
