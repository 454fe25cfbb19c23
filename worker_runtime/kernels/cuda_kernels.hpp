#pragma once

#include <memory>

#include "worker_runtime/kernels/cuda_device.hpp"
#include "worker_runtime/kernels/kernels.hpp"

namespace ddprun::runtime {

std::unique_ptr<Kernels> make_cuda_kernels(const CudaDevice& device);

}  // namespace ddprun::runtime
