#pragma once

// Takes the place of CUDA's header, so that a host compiler can build and run kernels.

#include <functional>
#include <type_traits>

#include <boost/pfr/core.hpp>

#include "../machine.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#undef __shared__
#define __shared__ static  // blocks run one at a time

extern thread_local uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

void __syncthreads();

namespace stand_in {
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);

// Goes by members, not by words: a struct's padding may hold half of an old pointer.
template <class Argument>
void require_no_host_pointer(const Argument& argument) {
  if constexpr (std::is_pointer_v<Argument>) {
    require(argument == nullptr || is_device_memory(argument),
            "a kernel got a host pointer for a device one");
  } else if constexpr (std::is_class_v<Argument>) {
    boost::pfr::for_each_field(argument,
                               [](const auto& member) { require_no_host_pointer(member); });
  }
}
}  // namespace stand_in

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               std::type_identity_t<Parameters>... arguments) {
  const dim3 grid = config->gridDim;
  const dim3 block = config->blockDim;
  stand_in::require(grid.x > 0 && block.x > 0 && block.x <= 1024, "a launch has an invalid size");
  stand_in::require(grid.y * grid.z * block.y * block.z == 1, "this emulation has one dimension");
  (stand_in::require_no_host_pointer(arguments), ...);
  stand_in::enqueue(config->stream, "a kernel's launch", [=] {
    stand_in::run_grid(grid, block, [&] { kernel(arguments...); });
    return true;
  });
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
