#pragma once

#include "agent/accelerators/vendor.hpp"

namespace ddprun {

const GpuVendor& amd();

}  // namespace ddprun
