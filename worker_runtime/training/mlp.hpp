#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ddprun/gradients.hpp"
#include "worker_runtime/kernels/kernels.hpp"

namespace ddprun::runtime {

struct Batch {
  Examples examples;
  const std::int32_t* chosen = nullptr;  // on the device
  int rows = 0;                          // may be zero, with more ranks than examples
};

struct TensorLayout {
  std::string name;  // as in a torch.nn.Sequential of Linear and ReLU
  std::vector<std::size_t> shape;
  std::size_t offset = 0;
  std::size_t count = 0;
};

// A multi-layer perceptron with ReLU and a cross-entropy loss. Parameters lie in one array, layer
// by layer: weights as [outputs][inputs], which is PyTorch's order, then biases.
class Mlp {
 public:
  // `widths` begins with the number of features and ends with the number of classes.
  Mlp(Device& device, std::vector<int> widths, int most_rows, std::uint64_t seed);

  const std::vector<TensorLayout>& tensors() const { return tensors_; }
  DeviceArray<float>& parameters() { return parameters_; }

  // The summed loss, and the number of right answers.
  DeviceArray<float>& totals() { return totals_; }
  void clear_totals() { kernels_.clear(totals_.data(), totals_.size()); }

  // Both add the batch to the totals. The gradients are those of `scale` times its summed loss.
  void score(const Batch& batch, float scale = 1);
  void backpropagate(const Batch& batch, float scale, Gradients& gradients);

 private:
  const float* weights(std::size_t layer) const {
    return parameters_.data() + tensors_[2 * layer].offset;
  }
  const float* biases(std::size_t layer) const {
    return parameters_.data() + tensors_[2 * layer + 1].offset;
  }

  Kernels& kernels_;
  std::vector<int> widths_;
  std::vector<TensorLayout> tensors_;
  DeviceArray<float> parameters_;
  DeviceArray<float> totals_;
  DeviceArray<std::uint8_t> labels_;
  std::vector<DeviceArray<float>> activations_;  // the input, then each layer's output
  std::vector<DeviceArray<float>> deltas_;       // for each hidden layer's output
};

}  // namespace ddprun::runtime
