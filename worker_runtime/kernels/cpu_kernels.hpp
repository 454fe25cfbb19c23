#pragma once

#include <memory>

#include "worker_runtime/kernels/kernels.hpp"

namespace ddprun::runtime {

std::unique_ptr<Kernels> make_cpu_kernels();

}  // namespace ddprun::runtime
