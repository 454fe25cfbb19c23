#pragma once

#include <optional>
#include <string>
#include <vector>

#include "agent/accelerators/gpu_reading.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/time.hpp"

namespace ddprun {

// A GPU that this node may assign to a worker.
struct VisibleGpu {
  std::string entry;     // as it is spelt in CUDA_VISIBLE_DEVICES
  std::string uuid;      // only if it is certain
  std::string identity;  // equal for two agents that mean the same GPU
  std::string pci_address;
  std::vector<GpuProcess> holders;  // before any worker started
  std::string label;   // the index or id by which people know it, even if `entry` is not
  std::string device;  // the driver's UUID for it or its parent; empty if in doubt
  GpuReading reading;  // when it was listed
  int usual_links = 0;

  bool is_mig() const { return entry.starts_with("MIG-"); }
};

// The GPUs that this node's workers may be given.
struct VisibleGpus {
  std::vector<VisibleGpu> gpus;
  bool inherited = false;  // otherwise the indices are ours, and need CUDA_DEVICE_ORDER=PCI_BUS_ID
  std::vector<std::string> warnings;
  // Why expected GPUs are missing. If none remain, the job must not start.
  std::string trouble;
  TimePoint listed_at;
};

// An empty list, "-1" and Slurm's "NoDevFiles" are the usual ways to ask for no GPU.
inline bool asks_for_no_gpu(const std::optional<std::string>& visible_devices) {
  if (!visible_devices) return false;
  const std::string first(trim(visible_devices->substr(0, visible_devices->find(','))));
  return first.empty() || first == "-1" || first == "NoDevFiles";
}

}  // namespace ddprun
