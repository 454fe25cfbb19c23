#pragma once

// Two filters choose among AMD's GPUs. ROCR_VISIBLE_DEVICES comes first. HIP_VISIBLE_DEVICES, or
// else CUDA_VISIBLE_DEVICES, then counts within what is left. Nothing here does I/O.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "agent/accelerators/amd/topology.hpp"
#include "agent/accelerators/visible_gpus.hpp"

namespace ddprun {

inline constexpr const char* rocr_list_name = "ROCR_VISIBLE_DEVICES";
inline constexpr const char* hip_list_name = "HIP_VISIBLE_DEVICES";
inline constexpr const char* cuda_list_name = "CUDA_VISIBLE_DEVICES";

struct RocmVariables {
  std::optional<std::string> rocr;
  std::optional<std::string> hip;
  std::optional<std::string> cuda;

  // Slurm gives both filters the same list, and means it once. HIP would apply it twice, and so
  // find no GPU under "2,3".
  std::optional<std::string> second_filter() const;
  // The name of the variable that has the last word.
  const char* deciding() const;
};

// Each GPU's entry is its spelling in ROCR_VISIBLE_DEVICES, or else its index on the machine.
// `machine` is the same for all agents that share a kernel. An integrated GPU is left out unless a
// variable names it, or the job `insists` on a GPU and there is no other.
VisibleGpus find_visible_amd_gpus(const AmdTopology& topology, const RocmVariables& variables,
                                  const std::string& machine, bool insists);

// Each of these takes a list of such entries, and keeps a worker or another agent to them.
std::map<std::string, std::string> amd_worker_variables(const std::string& list,
                                                        const RocmVariables& inherited);
std::map<std::string, std::string> amd_agent_variables(const std::string& list,
                                                       const std::vector<VisibleGpu>& all);

}  // namespace ddprun
