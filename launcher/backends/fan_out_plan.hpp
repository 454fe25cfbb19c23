#pragma once

// These functions validate all settings in the launcher, so that a mistake is reported once rather
// than by every node. They throw UsageError.

#include <optional>
#include <vector>

#include "launcher/backends/fan_out.hpp"
#include "launcher/sites/slurm/slurm.hpp"
#include "launcher/sites/slurm/srun_call.hpp"

namespace ddprun {

// Resolves and returns --nnodes, given that `source` lists `named` nodes.
protocol::NodeRange count_nodes(JobSpec& spec, std::size_t named, std::size_t by_default,
                                const std::string& source);

// Builds the plan, except for the nodes' transports.
FanOut plan_nodes(const JobSpec& spec, const Installation& installation,
                  std::vector<std::string> hosts);

// Gives a job that its nodes will record an id, and no stdin if it detaches.
void name_recorded_job(JobSpec& spec, bool detaches);

// Has each of the plan's nodes started by its daemon. Returns the launch's identity.
std::string start_through(const std::vector<Daemon>& daemons, const service::GpuRequest& gpus,
                          bool detaches, FanOut& plan);

// Adds the number of nodes to `spec`.
FanOut plan_hosts(JobSpec& spec, const Installation& installation);

// srun's whole command, in which `words` are ddprun's arguments.
std::vector<std::string> srun_words(const SrunCall& call, const Installation& installation,
                                    const std::vector<std::string>& words);

FanOut plan_through_srun(const JobSpec& spec, const Installation& installation,
                         const std::optional<SlurmJob>& job, const SrunCall& call,
                         const std::vector<std::string>& words);

}  // namespace ddprun
