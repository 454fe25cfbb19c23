#include "agent/accelerators/amd/amd.hpp"
#include "agent/accelerators/nvidia/nvidia.hpp"
#include "agent/accelerators/vendor.hpp"

namespace ddprun {

// NVIDIA wins a tie, and where there are no GPUs it explains why. Looking for its libraries takes
// time, so it is asked only if it has a rival.
const GpuVendor& gpu_vendor() {
  static const GpuVendor& chosen = []() -> const GpuVendor& {
    const GpuVendor::Presence rival = amd().presence();
    return rival != GpuVendor::Presence::none && rival > nvidia().presence() ? amd() : nvidia();
  }();
  return chosen;
}

}  // namespace ddprun
