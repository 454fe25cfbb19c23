#pragma once

#include <optional>
#include <string>
#include <vector>

#include "agent/devices/inventory.hpp"

namespace ddprun {

struct VisibleGpu {
  std::string entry;     // as it is spelt in CUDA_VISIBLE_DEVICES
  std::string uuid;      // only if it is certain
  std::string identity;  // equal for two agents that mean the same GPU
  std::string pci_address;
  std::vector<GpuProcess> holders;  // before any worker started

  bool is_mig() const { return entry.starts_with("MIG-"); }
};

// The GPUs that this node's workers may be given.
struct VisibleGpus {
  std::vector<VisibleGpu> gpus;
  bool inherited = false;  // otherwise the indices are ours, and need CUDA_DEVICE_ORDER=PCI_BUS_ID
  std::vector<std::string> warnings;
};

struct CudaVariables {
  std::optional<std::string> visible_devices;
  std::optional<std::string> device_order;
};

// Reads an inherited list as CUDA would, or makes one from the inventory.
VisibleGpus find_visible_gpus(const GpuInventory& inventory, const CudaVariables& variables,
                              const std::string& host);

}  // namespace ddprun
