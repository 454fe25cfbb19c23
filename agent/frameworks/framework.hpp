#pragma once

#include <map>
#include <optional>
#include <string>

#include "agent/config/agent_config.hpp"

namespace ddprun {

using Environment = std::map<std::string, std::string>;

// The settings that differ between the workers of one node.
struct WorkerPlace {
  int local_rank = 0;
  std::optional<GpuPin> pin;
  std::string agent_socket;
  std::string snapshot_socket;  // empty in a job that has no use for snapshots
  int mpi_port = 0;             // zero in a job of one rank
  std::string scratch_directory;
  std::string error_file;
  std::string crash_file;
  std::string imports_file;  // for --preload, if a standby is to follow this worker
};

// All that is known about a worker as it is started.
struct WorkerContext {
  const AgentConfig& config;
  const protocol::Assignment& node;
  const WorkerPlace& place;

  // Its GPU's index among those that it sees, if it has one.
  int seen_local_rank() const {
    if (place.pin) return place.pin->ordinal;
    return config.virtual_local_rank ? 0 : place.local_rank;
  }
};

// Each sets the variables by which one framework finds its place in the job. Any wrapper may start
// any program, so every worker gets them all.
void add_pytorch_variables(const WorkerContext& worker, Environment& environment);
void add_mpi_variables(const WorkerContext& worker, Environment& environment);
void add_python_hook(const WorkerContext& worker, Environment& environment);

}  // namespace ddprun
