#include "worker_runtime/training/mlp.hpp"

#include <cmath>

#include "worker_runtime/training/random.hpp"

namespace ddprun::runtime {

Mlp::Mlp(Backend& backend, const std::vector<int>& widths, int most_rows, std::uint64_t seed)
    : kernels_(*backend.kernels),
      layers_(lay_out(widths)),
      parameters_(*backend.device, initial_parameters(layers_, seed)),
      gradients_(*backend.device, parameters_.size() + totals_count),
      labels_(*backend.device, most_rows) {
  for (std::size_t at = 0; at < widths.size(); ++at) {
    const std::size_t size = static_cast<std::size_t>(most_rows) * widths[at];
    activations_.emplace_back(*backend.device, size);
    if (at > 0 && at < layers_.size()) deltas_.emplace_back(*backend.device, size);
  }
}

std::vector<Mlp::Layer> Mlp::lay_out(const std::vector<int>& widths) {
  std::vector<Layer> layers;
  std::size_t offset = 0;
  for (std::size_t at = 1; at < widths.size(); ++at) {
    const std::size_t biases = offset + static_cast<std::size_t>(widths[at - 1]) * widths[at];
    layers.push_back({widths[at - 1], widths[at], offset, biases});
    offset = biases + widths[at];
  }
  return layers;
}

// Uniform within 1/sqrt(inputs), the distribution that torch.nn.Linear starts from.
std::vector<float> Mlp::initial_parameters(const std::vector<Layer>& layers, std::uint64_t seed) {
  Random random(seed);
  std::vector<float> values;
  for (const Layer& layer : layers) {
    const float bound = 1 / std::sqrt(static_cast<float>(layer.inputs));
    while (values.size() < layer.biases + layer.outputs)
      values.push_back(bound * random.symmetric());
  }
  return values;
}

void Mlp::score(const Batch& batch, float scale) {
  if (batch.rows == 0) return;
  kernels_.gather(batch.examples, batch.chosen, batch.rows, activations_.front().data(),
                  labels_.data());
  for (std::size_t at = 0; at < layers_.size(); ++at) {
    const Layer& layer = layers_[at];
    float* const output = activations_[at + 1].data();
    kernels_.multiply({activations_[at].data(), batch.rows, layer.inputs},
                      {parameters_.data() + layer.weights, layer.inputs, layer.outputs, true},
                      output);
    kernels_.add_bias(output, parameters_.data() + layer.biases, batch.rows, layer.outputs,
                      at + 1 < layers_.size());
  }
  kernels_.softmax_cross_entropy(activations_.back().data(), labels_.data(), batch.rows,
                                 layers_.back().outputs, scale, totals());
}

void Mlp::backpropagate(const Batch& batch, float scale) {
  if (batch.rows == 0) {
    kernels_.clear(gradients_.data(), gradients_.size());
    return;
  }
  kernels_.clear(totals(), totals_count);
  score(batch, scale);

  const float* delta = activations_.back().data();
  for (std::size_t at = layers_.size(); at-- > 0;) {
    const Layer& layer = layers_[at];
    const float* const input = activations_[at].data();
    kernels_.multiply({delta, layer.outputs, batch.rows, true}, {input, batch.rows, layer.inputs},
                      gradients_.data() + layer.weights);
    kernels_.sum_rows(delta, batch.rows, layer.outputs, gradients_.data() + layer.biases);
    if (at == 0) break;

    float* const earlier = deltas_[at - 1].data();
    kernels_.multiply({delta, batch.rows, layer.outputs},
                      {parameters_.data() + layer.weights, layer.outputs, layer.inputs}, earlier);
    kernels_.relu_backward(earlier, input, static_cast<std::size_t>(batch.rows) * layer.inputs);
    delta = earlier;
  }
}

}  // namespace ddprun::runtime
