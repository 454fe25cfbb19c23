#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "launcher/remote/departure.hpp"
#include "rendezvous/net/event_loop.hpp"
#include "rendezvous/protocol/launcher_messages.hpp"

namespace ddprun {

// A way to start an agent elsewhere and to stay in touch with it. Destroying it hangs up, which
// ends that agent's job.
class Transport {
 public:
  // None is called before the factory returns, and any may destroy the transport.
  struct Handlers {
    net::Callback on_ready;  // for an order
    std::function<void(launcher_link::Message)> on_message;
    std::function<void(Departure)> on_gone;  // at most once, and last
  };

  using Factory = std::function<std::unique_ptr<Transport>(net::EventLoop&, Handlers)>;

  virtual ~Transport() = default;

  virtual void send(const launcher_link::Message& message) = 0;
};

}  // namespace ddprun
