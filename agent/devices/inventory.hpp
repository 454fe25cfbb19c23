#pragma once

#include <string>
#include <vector>

#include "rendezvous/protocol/time.hpp"

namespace ddprun {

struct Gpu {
  std::string uuid;  // empty if the driver could not reach the device
  std::vector<std::string> mig_instances;
  std::string pci_address;  // as sysfs spells it
};

struct GpuInventory {
  bool known = false;     // the driver answered
  std::string problem;    // why not, unless there simply is no driver
  std::vector<Gpu> gpus;  // in PCI order
};

// Asks NVML in a child process, so that a wedged or crashing driver cannot take ddprun with it.
// Call it before any thread exists.
GpuInventory list_gpus(Duration timeout);

}  // namespace ddprun
