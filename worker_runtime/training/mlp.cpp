#include "worker_runtime/training/mlp.hpp"

#include <cmath>

#include <fmt/core.h>

#include "worker_runtime/training/random.hpp"

namespace ddprun::runtime {
namespace {

std::vector<TensorLayout> lay_out(const std::vector<int>& widths) {
  std::vector<TensorLayout> tensors;
  std::size_t offset = 0;
  for (std::size_t layer = 0; layer + 1 < widths.size(); ++layer) {
    const std::size_t inputs = widths[layer];
    const std::size_t outputs = widths[layer + 1];
    tensors.push_back(
        {fmt::format("{}.weight", 2 * layer), {outputs, inputs}, offset, outputs * inputs});
    tensors.push_back(
        {fmt::format("{}.bias", 2 * layer), {outputs}, offset + outputs * inputs, outputs});
    offset += outputs * (inputs + 1);
  }
  return tensors;
}

// Uniform within 1/sqrt(inputs), the distribution that torch.nn.Linear starts from.
std::vector<float> initial_parameters(const std::vector<int>& widths, std::uint64_t seed) {
  Random random(seed);
  std::vector<float> values;
  for (std::size_t layer = 0; layer + 1 < widths.size(); ++layer) {
    const float bound = 1 / std::sqrt(static_cast<float>(widths[layer]));
    std::generate_n(std::back_inserter(values), std::int64_t{widths[layer] + 1} * widths[layer + 1],
                    [&] { return bound * random.symmetric(); });
  }
  return values;
}

}  // namespace

Mlp::Mlp(Device& device, std::vector<int> widths, int most_rows, std::uint64_t seed)
    : kernels_(kernels_of(device)),
      widths_(std::move(widths)),
      tensors_(lay_out(widths_)),
      parameters_(device, initial_parameters(widths_, seed)),
      totals_(device, 2),
      labels_(device, most_rows) {
  for (std::size_t at = 0; at < widths_.size(); ++at) {
    const std::size_t size = static_cast<std::size_t>(most_rows) * widths_[at];
    activations_.emplace_back(device, size);
    if (at > 0 && at + 1 < widths_.size()) deltas_.emplace_back(device, size);
  }
}

void Mlp::score(const Batch& batch, float scale) {
  if (batch.rows == 0) return;
  kernels_.gather(batch.examples, batch.chosen, batch.rows, activations_.front().data(),
                  labels_.data());
  for (std::size_t layer = 0; layer + 1 < widths_.size(); ++layer) {
    const int inputs = widths_[layer];
    const int outputs = widths_[layer + 1];
    float* const output = activations_[layer + 1].data();
    kernels_.multiply({activations_[layer].data(), batch.rows, inputs},
                      {weights(layer), inputs, outputs, true}, output);
    kernels_.add_bias(output, biases(layer), batch.rows, outputs, layer + 2 < widths_.size());
  }
  kernels_.softmax_cross_entropy(activations_.back().data(), labels_.data(), batch.rows,
                                 widths_.back(), scale, totals_.data());
}

void Mlp::backpropagate(const Batch& batch, float scale, Gradients& gradients) {
  if (batch.rows == 0) {
    kernels_.clear(gradients.all().data(), gradients.all().size());
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) gradients.ready(tensor);
    return;
  }
  score(batch, scale);

  const float* delta = activations_.back().data();
  for (std::size_t layer = widths_.size() - 1; layer-- > 0;) {
    const int inputs = widths_[layer];
    const int outputs = widths_[layer + 1];
    const float* const input = activations_[layer].data();
    kernels_.sum_rows(delta, batch.rows, outputs, gradients.data(2 * layer + 1));
    gradients.ready(2 * layer + 1);
    kernels_.multiply({delta, outputs, batch.rows, true}, {input, batch.rows, inputs},
                      gradients.data(2 * layer));
    gradients.ready(2 * layer);
    if (layer == 0) break;

    float* const earlier = deltas_[layer - 1].data();
    kernels_.multiply({delta, batch.rows, outputs}, {weights(layer), outputs, inputs}, earlier);
    kernels_.relu_backward(earlier, input, static_cast<std::size_t>(batch.rows) * inputs);
    delta = earlier;
  }
}

}  // namespace ddprun::runtime
