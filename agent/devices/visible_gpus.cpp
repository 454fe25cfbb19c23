#include "agent/devices/visible_gpus.hpp"

#include <algorithm>
#include <charconv>

#include <fmt/core.h>

#include "rendezvous/protocol/text.hpp"

namespace ddprun {
namespace {

VisibleGpus list_all(const GpuInventory& inventory) {
  VisibleGpus visible;
  // CUDA leaves a broken GPU out of its numbering, and NVML does not.
  const bool indices_hold = std::ranges::none_of(inventory.gpus, [](const Gpu& gpu) {
    return gpu.uuid.empty() || !gpu.mig_instances.empty();
  });
  for (std::size_t index = 0; index < inventory.gpus.size(); ++index) {
    const Gpu& gpu = inventory.gpus[index];
    for (const std::string& mig : gpu.mig_instances)
      visible.gpus.push_back({mig, mig, mig, gpu.pci_address});
    if (gpu.uuid.empty()) {
      visible.warnings.push_back(fmt::format("GPU {} does not answer and is left out", index));
    } else if (gpu.mig_instances.empty()) {
      visible.gpus.push_back(
          {indices_hold ? std::to_string(index) : gpu.uuid, gpu.uuid, gpu.uuid, gpu.pci_address});
    }
  }
  return visible;
}

std::optional<VisibleGpu> by_uuid(const std::string& entry, const GpuInventory& inventory) {
  if (!inventory.known) return VisibleGpu{entry, "", entry};
  std::vector<Gpu> matches;
  for (const Gpu& gpu : inventory.gpus) {
    if (lowercase(gpu.uuid).starts_with(lowercase(entry))) matches.push_back(gpu);
  }
  if (matches.size() != 1) return std::nullopt;
  return VisibleGpu{entry, matches[0].uuid, matches[0].uuid, matches[0].pci_address};
}

// MIG ids have several spellings, and listing them may need privileges, so they pass unchecked.
VisibleGpu by_mig_id(const std::string& entry, const GpuInventory& inventory) {
  const auto parent = std::ranges::find_if(inventory.gpus, [&](const Gpu& gpu) {
    return std::ranges::count(gpu.mig_instances, entry) > 0;
  });
  if (parent == inventory.gpus.end()) return {entry, "", entry};
  return {entry, entry, entry, parent->pci_address};
}

std::optional<VisibleGpu> by_index(const std::string& entry, const GpuInventory& inventory,
                                   const CudaVariables& variables, const std::string& host) {
  // CUDA reads the leading digits and ignores the rest.
  std::size_t index = 0;
  if (std::from_chars(entry.data(), entry.data() + entry.size(), index).ec != std::errc{}) {
    return std::nullopt;
  }
  if (!inventory.known) return VisibleGpu{entry, "", fmt::format("{}#{}", host, index)};
  if (index >= inventory.gpus.size()) return std::nullopt;

  // By default CUDA puts the fastest GPU first, so an index need not mean what it does to NVML.
  const bool same_order = variables.device_order == "PCI_BUS_ID" || inventory.gpus.size() == 1;
  const Gpu& gpu = inventory.gpus[index];
  const bool is_certain = same_order && gpu.mig_instances.empty() &&
                          std::ranges::none_of(inventory.gpus, &std::string::empty, &Gpu::uuid);
  return VisibleGpu{entry, is_certain ? gpu.uuid : "",
                    gpu.uuid.empty() ? fmt::format("{}#{}", host, index) : gpu.uuid,
                    gpu.pci_address};
}

bool is_index(const std::string& entry) {
  return !entry.starts_with("GPU-") && !entry.starts_with("MIG-");
}

}  // namespace

VisibleGpus find_visible_gpus(const GpuInventory& inventory, const CudaVariables& variables,
                              const std::string& host) {
  VisibleGpus visible =
      variables.visible_devices ? VisibleGpus{.inherited = true} : list_all(inventory);
  if (!inventory.problem.empty()) {
    visible.warnings.push_back("the GPUs could not be listed: " + inventory.problem);
  }
  for (const std::string& field : split(variables.visible_devices.value_or(""), ',')) {
    const std::string entry(trim(field));
    std::optional<VisibleGpu> gpu;
    if (is_index(entry)) {
      gpu = by_index(entry, inventory, variables, host);
    } else {
      gpu = entry.starts_with("MIG-") ? by_mig_id(entry, inventory) : by_uuid(entry, inventory);
    }
    if (gpu && !visible.gpus.empty() && is_index(entry) != is_index(visible.gpus.front().entry)) {
      gpu.reset();
    }

    if (!gpu) {
      // "-1" and Slurm's "NoDevFiles" are the usual ways to ask for none.
      if (entry.empty() || entry == "-1" || entry == "NoDevFiles") break;
      visible.warnings.push_back(fmt::format(
          "CUDA_VISIBLE_DEVICES entry '{}' names no GPU here, or mixes indices with UUIDs; CUDA "
          "ignores it and everything after it",
          entry));
      break;
    }
    if (std::ranges::count(visible.gpus, gpu->identity, &VisibleGpu::identity) > 0) {
      visible.warnings.push_back(fmt::format(
          "CUDA_VISIBLE_DEVICES names GPU '{}' twice, which makes CUDA see no GPU at all", entry));
      visible.gpus.clear();
      break;
    }
    visible.gpus.push_back(std::move(*gpu));
  }
  for (VisibleGpu& gpu : visible.gpus) {
    const auto known = std::ranges::find(inventory.gpus, gpu.identity, &Gpu::uuid);
    if (known != inventory.gpus.end()) gpu.holders = known->holders;
  }
  return visible;
}

}  // namespace ddprun
