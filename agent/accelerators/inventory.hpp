#pragma once

#include <optional>
#include <string>
#include <vector>

#include "agent/accelerators/gpu_reading.hpp"

namespace ddprun {

struct Gpu {
  std::string uuid;  // empty if the driver could not reach the device
  std::vector<std::string> mig_instances;
  std::string pci_address;  // as sysfs spells it
  std::string model;
  GpuReading reading;
  std::vector<GpuProcess> holders;
};

struct CudaCount {
  int gpus = 0;         // within CUDA_VISIBLE_DEVICES
  std::string problem;  // why there are none
};

struct GpuInventory {
  bool known = false;     // the driver answered
  std::string problem;    // why not, unless there simply is no driver or no device
  std::vector<Gpu> gpus;  // in PCI order
  std::string driver_version;
  std::string cuda_version;       // the newest that the driver supports
  bool is_silent = false;         // the problem is that the driver hung or crashed
  int device_files = 0;           // of GPUs that this process is allowed
  std::optional<CudaCount> cuda;  // the runtime's count, if the listing had a problem
};

// A GPU that fails as the driver starts is not listed at all, but keeps its device file. Empty if
// there is no such GPU.
std::string describe_unlisted(const GpuInventory& inventory);

// How many NVLinks should work on this GPU, to judge by the others of its model.
int usual_links(const Gpu& gpu, const GpuInventory& inventory);

}  // namespace ddprun
