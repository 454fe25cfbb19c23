#pragma once

#include <cstddef>
#include <vector>

#include "ddprun/context.hpp"

namespace ddprun {

struct GradientOptions {
  // Tensors travel together until they fill this. Smaller buckets start sooner, and cost more.
  std::size_t bucket_bytes = std::size_t{8} << 20;

  // Backward passes that are added up before anything is sent.
  int accumulation = 1;

  // Halves the traffic, and keeps about three decimal digits.
  bool compress_to_bfloat16 = false;

  // Over the ranks.
  Reduction reduction = Reduction::average;
};

// Holds a model's float32 gradients in one array, and reduces them while the backward pass goes on.
//
//   for (tensor = last; ...; --tensor) { fill(gradients.data(tensor)); gradients.ready(tensor); }
//   if (gradients.finish()) update(gradients.all());
class Gradients {
 public:
  // `sizes` are in the order of the forward pass, and must be the same on every rank.
  Gradients(Context& context, const std::vector<std::size_t>& sizes, GradientOptions options = {});

  // Each pass overwrites these. The tensors lie one after the other in `all`.
  float* data(std::size_t tensor) const;
  const DeviceArray<float>& all() const { return values_; }

  // The kernels that fill this tensor are on the device's stream. Any order will do, but buckets
  // start from the last.
  void ready(std::size_t tensor);

  // Ends a pass in which every tensor was ready. True if it was the last of an accumulation: later
  // work on the device's stream then sees the reduced gradients.
  bool finish();

 private:
  struct Bucket {
    std::size_t first = 0;
    std::size_t count = 0;
    std::size_t first_tensor = 0;
    Work work;
  };

  void start(Bucket& bucket);
  void check_tensor(std::size_t tensor) const;

  Context& context_;
  GradientOptions options_;
  std::vector<std::size_t> offsets_;  // and then the total
  std::vector<Bucket> buckets_;       // in the order in which they start
  DeviceArray<float> values_;
  DeviceArray<float> accumulated_;
  DeviceArray<BFloat16> compressed_;

  std::vector<bool> is_ready_;
  std::size_t first_ready_;  // from this tensor on, all are
  std::size_t started_ = 0;
  int pass_ = 0;
};

}  // namespace ddprun
