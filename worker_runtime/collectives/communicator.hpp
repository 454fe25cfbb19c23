#pragma once

#include <cstddef>

namespace ddprun::runtime {

// Collectives over all ranks, in place, on the memory of the back end's device. They are ordered
// with its kernels and copies. All ranks must make the same calls in the same order. They throw
// Error.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual void all_reduce_sum(float* values, std::size_t count) = 0;
  virtual void broadcast(float* values, std::size_t count, int root) = 0;

  // Returns when every rank has reached it.
  virtual void barrier() = 0;
};

}  // namespace ddprun::runtime
