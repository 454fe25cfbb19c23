#pragma once

#include "agent/core/agent.hpp"
#include "launcher/history/history_recorder.hpp"

namespace ddprun {

// Runs this process as a node's agent, with ddprun's words and its history. Returns the exit code.
int run_node(const AgentConfig& config, JobHistory heading, HistoryRecorder::Places places,
             const PlanEpilogue& plan_epilogue);

}  // namespace ddprun
