#include "cuda_launches.hpp"

namespace ddprun::runtime::launch {
namespace {

constexpr unsigned block_size = 256;

template <class Body>
__global__ void for_each_index(std::size_t count, Body body) {
  const std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) body(index);
}

// Launch errors come back directly. cudaGetLastError would also return older, harmless ones.
template <class... Parameters>
cudaError_t enqueue(cudaStream_t stream, void (*kernel)(Parameters...), unsigned blocks,
                    Parameters... values) {
  void* arguments[] = {&values...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, block_size, arguments, 0,
                          stream);
}

template <class Body>
cudaError_t in_parallel(cudaStream_t stream, std::size_t count, Body body) {
  const auto blocks = static_cast<unsigned>((count + block_size - 1) / block_size);
  return enqueue(stream, for_each_index<Body>, blocks, count, body);
}

struct Gather {
  __device__ void operator()(std::size_t index) const {
    const std::size_t row = index / examples.features;
    const std::size_t column = index % examples.features;
    const std::size_t example = chosen[row];
    inputs[index] = scale_pixel(examples.pixels[example * examples.features + column]);
    if (column == 0) labels[row] = examples.labels[example];
  }

  Examples examples;
  const std::int32_t* chosen;
  float* inputs;
  std::uint8_t* labels;
};

struct AddBias {
  __device__ void operator()(std::size_t index) const {
    values[index] = activate(values[index] + bias[index % columns], relu);
  }

  float* values;
  const float* bias;
  int columns;
  bool relu;
};

struct ReluBackward {
  __device__ void operator()(std::size_t index) const {
    if (activations[index] <= 0) gradients[index] = 0;
  }

  float* gradients;
  const float* activations;
};

struct SumRows {
  __device__ void operator()(std::size_t column) const {
    float sum = 0;
    for (int row = 0; row < rows; ++row)
      sum += values[static_cast<std::size_t>(row) * columns + column];
    sums[column] = sum;
  }

  const float* values;
  int rows;
  int columns;
  float* sums;
};

struct AdamW {
  __device__ void operator()(std::size_t index) const {
    adamw_update(state.parameters[index], state.gradients[index], state.mean[index],
                 state.variance[index], step);
  }

  AdamWState state;
  AdamWStep step;
};

// One block, and no atomics, so that the totals are the same on every run.
__global__ void score_rows(float* logits, const std::uint8_t* labels, int rows, int classes,
                           float scale, float* totals) {
  __shared__ float losses[block_size];
  __shared__ float hits[block_size];
  const unsigned thread = threadIdx.x;
  losses[thread] = hits[thread] = 0;
  for (int row = static_cast<int>(thread); row < rows; row += block_size) {
    const RowScore score = softmax_cross_entropy_row(
        logits + static_cast<std::size_t>(row) * classes, classes, labels[row], scale);
    losses[thread] += score.loss;
    hits[thread] += score.is_correct ? 1 : 0;
  }
  for (unsigned half = block_size / 2; half > 0; half /= 2) {
    __syncthreads();
    if (thread < half) {
      losses[thread] += losses[thread + half];
      hits[thread] += hits[thread + half];
    }
  }
  if (thread == 0) {
    totals[0] += losses[0];
    totals[1] += hits[0];
  }
}

}  // namespace

cudaError_t gather(cudaStream_t stream, Examples examples, const std::int32_t* chosen, int rows,
                   float* inputs, std::uint8_t* labels) {
  return in_parallel(stream, static_cast<std::size_t>(rows) * examples.features,
                     Gather{examples, chosen, inputs, labels});
}

cudaError_t add_bias(cudaStream_t stream, float* values, const float* bias, int rows, int columns,
                     bool relu) {
  return in_parallel(stream, static_cast<std::size_t>(rows) * columns,
                     AddBias{values, bias, columns, relu});
}

cudaError_t softmax_cross_entropy(cudaStream_t stream, float* logits, const std::uint8_t* labels,
                                  int rows, int classes, float scale, float* totals) {
  return enqueue(stream, score_rows, 1, logits, labels, rows, classes, scale, totals);
}

cudaError_t relu_backward(cudaStream_t stream, float* gradients, const float* activations,
                          std::size_t count) {
  return in_parallel(stream, count, ReluBackward{gradients, activations});
}

cudaError_t sum_rows(cudaStream_t stream, const float* values, int rows, int columns, float* sums) {
  return in_parallel(stream, columns, SumRows{values, rows, columns, sums});
}

cudaError_t adamw(cudaStream_t stream, AdamWState state, std::size_t count, AdamWStep step) {
  return in_parallel(stream, count, AdamW{state, step});
}

}  // namespace ddprun::runtime::launch
