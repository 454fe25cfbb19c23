#pragma once

#include <memory>
#include <vector>

#include "worker_runtime/collectives/gloo_mesh.hpp"

namespace ddprun::runtime {

// Carries out one operation at a time, to its end. Everything throws Error.
class GlooOperations {
 public:
  explicit GlooOperations(const BackendRequest& request);

  void run(const Operation& operation);

 private:
  enum class Traffic { transfer, pair_reduction };

  void dispatch(const Operation& operation);
  void all_reduce(const Buffer& values, Reduction reduction);
  void reduce_in_ring(const Buffer& values, Reduction reduction) const;
  void reduce_in_pair(const Buffer& values, Reduction reduction);
  void all_to_all(const Buffer& sent, void* received) const;
  void reduce_scatter(const Operation& operation);
  void transfer(const Operation& operation) const;
  void swap(const Buffer& input, int to, const Buffer& output, int from, Traffic traffic) const;

  std::shared_ptr<gloo::Context> context_;  // null for a lone rank
  std::vector<char> scratch_;
};

}  // namespace ddprun::runtime
