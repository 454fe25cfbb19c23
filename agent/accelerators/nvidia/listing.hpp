#pragma once

// Which NVIDIA GPUs a machine has. Each question goes to a child process, so that a wedged or
// crashing driver cannot take ddprun with it.

#include <functional>
#include <optional>
#include <string>

#include "agent/accelerators/inventory.hpp"
#include "rendezvous/base/time.hpp"

namespace ddprun {

// Asks NVML, and calls `on_slow` if that takes more than a few seconds.
GpuInventory list_gpus(Duration timeout, const std::function<void()>& on_slow = {});

// Asks CUDA's own driver library, which is slower. Nothing if there is no such library.
std::optional<CudaCount> count_cuda_gpus(Duration timeout);

// CUDA needs the module nvidia-uvm, and NVML does not. Where its device file is missing, this has
// CUDA try to load it. Empty unless that fails.
std::string describe_missing_uvm(const GpuInventory& inventory, Duration timeout);

// The hidden first arguments that run ddprun as those child processes, and their entry points.
inline constexpr const char* list_gpus_word = "--list-gpus";
inline constexpr const char* count_gpus_word = "--count-cuda-gpus";
int print_gpu_list();
int print_cuda_count();

bool lacks_nvidia_libraries();

}  // namespace ddprun
