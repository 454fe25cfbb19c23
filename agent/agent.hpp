#pragma once

#include <functional>
#include <string>

#include "agent/agent_config.hpp"

namespace ddprun {

struct Ending {
  Verdict verdict;
  bool is_shared = false;  // otherwise this node reached it without the server
  tether::NodeStatus status;
  int voice = 0;  // AgentConfig::voice, as it is by now
};

// Records an ending and words it for stderr. It runs off the event loop, and may block.
using Epilogue = std::function<std::string(const Ending&)>;

// Runs one node's part of a job, to the end. It takes over the process: its signals, its limits
// and its children. No other thread may exist yet. Throws std::system_error if it cannot start.
Verdict run_agent(const AgentConfig& config, const Epilogue& epilogue);

}  // namespace ddprun
