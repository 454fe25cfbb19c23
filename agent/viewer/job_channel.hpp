#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "rendezvous/net/event_loop.hpp"
#include "rendezvous/protocol/inspection.hpp"

namespace ddprun {

// A viewer's connection to a running job. Destroying it hangs up.
class JobChannel {
 public:
  // None is called before the factory returns, and either may destroy the channel.
  struct Handlers {
    std::function<void(inspection::Answer)> on_answer;
    std::function<void(const std::string& problem)> on_closed;  // empty if the job has ended
  };

  using Factory = std::function<std::unique_ptr<JobChannel>(net::EventLoop&, Handlers)>;

  virtual ~JobChannel() = default;

  virtual void ask(std::optional<int> rank, inspection::Request request) = 0;
};

// Through the control socket of an agent on this machine.
JobChannel::Factory local_channel(const std::string& socket_name);

// The frame that asks an agent, and the answer in an agent's frame. The latter throws
// ProtocolError.
std::string encode_ask(std::optional<int> rank, inspection::Request request);
inspection::Answer decode_answer(std::string_view payload);

}  // namespace ddprun
