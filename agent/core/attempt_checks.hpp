#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "agent/accelerators/health_check.hpp"
#include "agent/frameworks/framework.hpp"
#include "agent/network/network_check.hpp"

namespace ddprun {

// Checks a node's GPUs, its network and its script, and runs --health-command, side by side before
// each attempt. Destroying it cancels them.
class AttemptChecks {
 public:
  struct Gpus {
    bool are_assigned = false;
    TimePoint listed_at;  // a fresh listing saves asking the driver again
  };

  // None is called from the constructor. The last two may destroy the checks.
  struct Handlers {
    std::function<void(const std::string&)> on_waiting;
    std::function<void(const std::vector<std::string>&)> on_notes;
    std::function<void(const Environment&)> on_variables;  // for the workers
    std::function<void(protocol::Software)> on_script;
    std::function<void(Cause)> on_fault;
    net::Callback on_passed;
  };

  AttemptChecks(net::EventLoop& loop, const AgentConfig& config,
                const protocol::Assignment& assignment, HealthMonitor& health, Gpus gpus,
                Handlers handlers);

 private:
  void on_health(const std::vector<GpuFault>& warnings, const std::optional<GpuFault>& obstacle);
  void on_network(NetworkCheck::Result result);
  void finish_one(std::optional<Cause> fault);

  const std::string& host_;
  Handlers handlers_;
  int unfinished_ = 2;
  HealthCheck health_;
  NetworkCheck network_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
