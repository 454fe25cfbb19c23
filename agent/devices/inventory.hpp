#pragma once

#include <string>
#include <vector>

#include "agent/devices/nvml.hpp"
#include "rendezvous/protocol/time.hpp"

namespace ddprun {

struct Gpu {
  std::string uuid;  // empty if the driver could not reach the device
  std::vector<std::string> mig_instances;
  std::string pci_address;  // as sysfs spells it
  std::string model;
  std::uint64_t ecc_errors = 0;  // uncorrected ones
  std::vector<GpuProcess> holders;
};

struct GpuInventory {
  bool known = false;     // the driver answered
  std::string problem;    // why not, unless there simply is no driver
  std::vector<Gpu> gpus;  // in PCI order
  std::string driver_version;
  std::string cuda_version;  // the newest that the driver supports
};

// Asks NVML in a child process, so that a wedged or crashing driver cannot take ddprun with it.
// Call it before any thread exists.
GpuInventory list_gpus(Duration timeout);

}  // namespace ddprun
