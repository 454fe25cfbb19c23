#pragma once

// Reductions in the host's memory, with NCCL's rules for an average: floats are scaled before they
// are summed, so that they cannot overflow, and integers are divided afterwards.

#include "ddprun/communicator.hpp"

namespace ddprun::runtime {

using Combine = void (*)(void* results, const void* left, const void* right, std::size_t count);

Combine combiner(DataType type, Reduction reduction);

void before_reducing(const Buffer& values, Reduction reduction, int world_size);
void after_reducing(const Buffer& values, Reduction reduction, int world_size);

}  // namespace ddprun::runtime
