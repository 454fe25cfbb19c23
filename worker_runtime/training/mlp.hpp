#pragma once

#include <cstdint>
#include <vector>

#include "worker_runtime/backends/backend.hpp"

namespace ddprun::runtime {

struct Batch {
  Examples examples;
  const std::int32_t* chosen = nullptr;  // on the device
  int rows = 0;                          // may be zero, with more ranks than examples
};

// A multi-layer perceptron with ReLU and a cross-entropy loss. Parameters lie in one array, layer
// by layer: weights as [outputs][inputs], which is PyTorch's order, then biases.
class Mlp {
 public:
  // The summed loss and the number of right answers follow the gradients, to share their
  // all-reduce.
  static constexpr std::size_t totals_count = 2;

  // `widths` begins with the number of features and ends with the number of classes.
  Mlp(Backend& backend, const std::vector<int>& widths, int most_rows, std::uint64_t seed);

  std::size_t parameter_count() const { return parameters_.size(); }
  DeviceArray<float>& parameters() { return parameters_; }
  DeviceArray<float>& gradients() { return gradients_; }
  float* totals() { return gradients_.data() + parameter_count(); }

  // Adds the batch to the totals.
  void score(const Batch& batch, float scale = 1);

  // Sets the totals, and the gradients of `scale` times the summed loss.
  void backpropagate(const Batch& batch, float scale);

 private:
  struct Layer {
    int inputs = 0;
    int outputs = 0;
    std::size_t weights = 0;  // offsets into the parameters and the gradients
    std::size_t biases = 0;
  };

  static std::vector<Layer> lay_out(const std::vector<int>& widths);
  static std::vector<float> initial_parameters(const std::vector<Layer>& layers,
                                               std::uint64_t seed);

  Kernels& kernels_;
  std::vector<Layer> layers_;
  DeviceArray<float> parameters_;
  DeviceArray<float> gradients_;
  DeviceArray<std::uint8_t> labels_;
  std::vector<DeviceArray<float>> activations_;  // the input, then each layer's output
  std::vector<DeviceArray<float>> deltas_;       // for each hidden layer's output
};

}  // namespace ddprun::runtime
