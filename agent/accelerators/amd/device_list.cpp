#include "agent/accelerators/amd/device_list.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

struct NamedAmdGpu {
  const AmdGpu* gpu = nullptr;
  std::string entry;
};
using NamedAmdGpus = std::vector<NamedAmdGpu>;

std::vector<std::string> rocr_entries(const std::string& list) {
  std::vector<std::string> entries = split(list, ',');
  for (std::string& entry : entries) entry = std::string(trim(entry));
  return entries;
}

// ROCR reads numbers as C does, and takes a UUID's beginning in either case if only one GPU has it.
const AmdGpu* find_as_rocr(const std::string& entry, const std::vector<AmdGpu>& gpus) {
  if (const std::string lower = lowercase(entry); lower.starts_with("gpu-")) {
    const auto fits = [&](const AmdGpu& gpu) { return lowercase(gpu.uuid).starts_with(lower); };
    if (lower == "gpu-" || std::ranges::count_if(gpus, fits) != 1) return nullptr;
    return &*std::ranges::find_if(gpus, fits);
  }
  char* end = nullptr;
  const long index = std::strtol(entry.c_str(), &end, 0);
  return *end == '\0' && index >= 0 && index < std::ssize(gpus) ? &gpus[index] : nullptr;
}

NamedAmdGpus filter_as_rocr(const std::string& list, const std::vector<AmdGpu>& gpus,
                            std::vector<std::string>& warnings) {
  NamedAmdGpus kept;
  for (const std::string& entry : rocr_entries(list)) {
    if (asks_for_no_gpu(entry)) break;
    const AmdGpu* const gpu = find_as_rocr(entry, gpus);
    if (gpu == nullptr || std::ranges::count(kept, gpu, &NamedAmdGpu::gpu) > 0) {
      warnings.push_back(fmt::format(
          "{} entry '{}' {}; ROCm ignores it and everything after it", rocr_list_name,
          printable(entry),
          gpu == nullptr ? "names no GPU here, or several that share a UUID" : "repeats a GPU"));
      break;
    }
    kept.push_back({gpu, entry});
  }
  return kept;
}

// HIP takes only plain numbers, and the first GPU whose UUID begins in that way.
const NamedAmdGpu* find_as_hip(const std::string& entry, const NamedAmdGpus& gpus) {
  for (std::size_t index = 0; index < gpus.size(); ++index) {
    if (entry == std::to_string(index) ||
        (entry.starts_with("GPU-") && gpus[index].gpu->uuid.starts_with(entry)))
      return &gpus[index];
  }
  return nullptr;
}

NamedAmdGpus filter_as_hip(std::string list, const RocmVariables& variables,
                           const NamedAmdGpus& gpus, std::vector<std::string>& warnings) {
  if (list.size() > 1 && list.starts_with('"') && list.ends_with('"'))
    list = list.substr(1, list.size() - 2);
  NamedAmdGpus kept;
  for (const std::string& entry : split(list, ',')) {
    if (asks_for_no_gpu(entry)) break;
    const NamedAmdGpu* const named = find_as_hip(entry, gpus);
    if (named == nullptr) {
      warnings.push_back(
          fmt::format("{} entry '{}' names no GPU {}; HIP ignores it and everything after it",
                      variables.deciding(), printable(entry),
                      variables.rocr ? fmt::format("of the {} that {} leaves, which count from 0",
                                                   gpus.size(), rocr_list_name)
                                     : "here"));
      break;
    }
    if (std::ranges::count(kept, named->gpu, &NamedAmdGpu::gpu) == 0) kept.push_back(*named);
  }
  return kept;
}

bool is_integrated_gpu(const NamedAmdGpu& named) {
  return named.gpu->kind == AmdGpu::Kind::integrated;
}

}  // namespace

std::optional<std::string> RocmVariables::second_filter() const {
  const std::optional<std::string>& list = hip ? hip : cuda;
  return list == rocr ? std::nullopt : list;
}

const char* RocmVariables::deciding() const {
  if (!second_filter()) return rocr ? rocr_list_name : hip_list_name;
  return hip ? hip_list_name : cuda_list_name;
}

VisibleGpus find_visible_amd_gpus(const AmdTopology& topology, const RocmVariables& variables,
                                  const std::string& machine, bool insists) {
  const std::optional<std::string> second = variables.second_filter();
  VisibleGpus visible{.inherited = variables.rocr || second};
  if (topology.gpus.empty() || asks_for_no_gpu(variables.rocr)) return visible;

  NamedAmdGpus kept;
  for (const AmdGpu& gpu : topology.gpus) kept.push_back({&gpu, std::to_string(kept.size())});
  if (variables.rocr) kept = filter_as_rocr(*variables.rocr, topology.gpus, visible.warnings);
  if (second && !kept.empty()) kept = filter_as_hip(*second, variables, kept, visible.warnings);
  if (!visible.inherited && !(insists && std::ranges::all_of(kept, is_integrated_gpu)))
    std::erase_if(kept, is_integrated_gpu);

  // A Radeon may only be there to drive a screen, so it does not keep a job from the CPU.
  if (!topology.problem.empty() && !kept.empty()) {
    const std::string problem = "ROCm cannot start, since " + topology.problem;
    if (insists || std::ranges::count(topology.gpus, AmdGpu::Kind::instinct, &AmdGpu::kind) > 0)
      return {.trouble = problem};
    return {.warnings = {problem + "; no GPU is assigned, and --device cpu silences this"}};
  }
  for (const auto& [gpu, entry] : kept) {
    // Partitions share a UUID, and some GPUs have none, but each has a render node of its own.
    const bool has_own_uuid = std::ranges::count(topology.gpus, gpu->uuid, &AmdGpu::uuid) == 1;
    visible.gpus.push_back(
        {.entry = entry,
         .uuid = has_own_uuid ? gpu->uuid : "",
         .identity = fmt::format("{}/{}/{}", gpu->uuid, machine, gpu->render_minor),
         .pci_address = gpu->pci_address,
         .label = entry});
  }
  return visible;
}

// The first filter stays as it is, because RCCL reaches only those peers directly that it leaves.
// HIP_VISIBLE_DEVICES would overrule a script that sets CUDA_VISIBLE_DEVICES, so it is set only
// where it is there already, or where PyTorch would otherwise count the first filter's entries.
std::map<std::string, std::string> amd_worker_variables(const std::string& list,
                                                        const RocmVariables& inherited) {
  std::vector<std::string> entries = split(list, ',');
  const std::vector<std::string> first = rocr_entries(inherited.rocr.value_or(""));
  if (inherited.rocr) {
    for (std::string& entry : entries)
      entry = std::to_string(std::ranges::find(first, entry) - first.begin());
  }
  std::map<std::string, std::string> variables{{cuda_list_name, join(entries, ",")}};
  if (inherited.hip || (inherited.rocr && first.size() != entries.size()))
    variables[hip_list_name] = join(entries, ",");
  return variables;
}

// The first filter holds whatever a job does with the second. Indices shift when a GPU is lost, so
// UUIDs are better. The second filter is set to replace any that came with the job.
std::map<std::string, std::string> amd_agent_variables(const std::string& list,
                                                       const std::vector<VisibleGpu>& all) {
  std::vector<std::string> entries = split(list, ',');
  std::vector<std::string> positions;
  for (std::string& entry : entries) {
    const auto gpu = std::ranges::find(all, entry, &VisibleGpu::entry);
    if (gpu != all.end() && !gpu->uuid.empty()) entry = gpu->uuid;
    positions.push_back(std::to_string(positions.size()));
  }
  return {{rocr_list_name, join(entries, ",")},
          {hip_list_name, join(positions, ",")},
          {cuda_list_name, join(positions, ",")}};
}

}  // namespace ddprun
