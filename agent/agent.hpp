#pragma once

#include <functional>
#include <string>

#include "agent/agent_config.hpp"

namespace ddprun {

// Records a verdict and words it for stderr. It runs off the event loop, and may block.
// `is_shared` is false for one that this node reached without the server.
using Epilogue = std::function<std::string(const Verdict&, bool is_shared)>;

// Runs one node's part of a job, to the end. It takes over the process: its signals, its limits
// and its children. No other thread may exist yet. Throws std::system_error if it cannot start.
Verdict run_agent(const AgentConfig& config, const Epilogue& epilogue);

}  // namespace ddprun
