#pragma once

// What an agent finds out about its node before it joins, and what it makes of its assignment.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "agent/config/agent_config.hpp"
#include "agent/core/worker_group.hpp"

namespace ddprun {

// Blocks for as long as the driver takes, and calls `on_slow` if that is long.
VisibleGpus survey_gpus(const AgentConfig& config, const std::function<void()>& on_slow = {});

// Why a node whose GPU or driver has this fault starts no workers.
Cause unfit_node_cause(const std::string& host, const GpuFault& fault);

// Whether a SIGTERM to this process concerns only its node. Slurm and systemd send theirs to stop
// the job. Call before the ServiceManager takes systemd's variables.
bool is_sigterm_for_one_node(const AgentConfig& config);

protocol::Join make_join(const AgentConfig& config, const VisibleGpus& gpus);

// The program's name and a checksum of its contents, if it is a script. May block.
std::optional<protocol::Software> identify_script(const Program& program);

struct NodeSetup {
  NodePlan plan;
  std::vector<std::string> notes;
  std::optional<Cause> fault;
};

NodeSetup set_up_node(const AgentConfig& config, const VisibleGpus& gpus,
                      protocol::Assignment assignment);

// What `ddprun status` shows of this node, except its state and age.
// How a spare would most likely start its workers.
NodePlan plan_as_spare(const AgentConfig& config, const VisibleGpus& gpus);

launcher_link::NodeStatus describe_node(const AgentConfig& config, const WorkerGroup& group);

job_event::AttemptStarted describe_start(const AgentConfig& config, const NodePlan& plan);

}  // namespace ddprun
