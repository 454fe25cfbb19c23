#pragma once

#include <functional>
#include <optional>

#include "agent/config/agent_config.hpp"
#include "rendezvous/net/event_loop.hpp"

namespace ddprun {

// Stops a job a little ahead of Slurm's time limit, if it gains by that.
class TimeLimit {
 public:
  TimeLimit(net::EventLoop& loop, const AgentConfig& config, std::function<bool()> gains,
            std::function<void(Cause)> stop);

 private:
  void ask();
  void on_answer(std::optional<Duration> left);

  net::EventLoop& loop_;
  const AgentConfig& config_;
  std::function<bool()> gains_;
  std::function<void(Cause)> stop_;
  std::optional<Duration> margin_;
  net::Timer timer_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
