#include <cuda_runtime.h>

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
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(block_size);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, values...);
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
    gradients[index] = activations[index] > 0 ? gradients[index] : 0;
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

struct Add {
  __device__ void operator()(std::size_t index) const { sums[index] += values[index]; }

  float* sums;
  const float* values;
};

struct Compress {
  __device__ void operator()(std::size_t index) const {
    bfloats[index] = to_bfloat16(values[index]);
  }

  const float* values;
  std::uint16_t* bfloats;
};

struct Expand {
  __device__ void operator()(std::size_t index) const {
    values[index] = from_bfloat16(bfloats[index]);
  }

  const std::uint16_t* bfloats;
  float* values;
};

struct AdamW {
  __device__ void operator()(std::size_t index) const {
    const float factor = state.clip_factor == nullptr ? 1 : *state.clip_factor;
    adamw_update(state.parameters[index], factor * state.gradients[index], state.mean[index],
                 state.variance[index], step);
  }

  AdamWState state;
  AdamWStep step;
};

// Every thread of a block must call it, and gets the sum. There are no atomics anywhere, so that
// results are the same on every run.
__device__ float sum_over_block(float term) {
  __shared__ float terms[block_size];  // NOLINT(modernize-avoid-c-arrays)
  const unsigned thread = threadIdx.x;
  terms[thread] = term;
  for (unsigned half = block_size / 2; half > 0; half /= 2) {
    __syncthreads();
    if (thread < half) terms[thread] += terms[thread + half];
  }
  __syncthreads();
  const float sum = terms[0];
  __syncthreads();
  return sum;
}

// One block.
__global__ void score_rows(float* logits, const std::uint8_t* labels, int rows, int classes,
                           float scale, float* totals) {
  float loss = 0;
  float hits = 0;
  for (int row = static_cast<int>(threadIdx.x); row < rows; row += block_size) {
    const RowScore score = softmax_cross_entropy_row(
        logits + static_cast<std::size_t>(row) * classes, classes, labels[row], scale);
    loss += score.loss;
    hits += score.is_correct ? 1 : 0;
  }
  loss = sum_over_block(loss);
  hits = sum_over_block(hits);
  if (threadIdx.x == 0) {
    totals[0] += loss;
    totals[1] += hits;
  }
}

// One sum for each block.
__global__ void sum_squares(const float* values, std::size_t count, float* sums) {
  float sum = 0;
  for (std::size_t index = std::size_t{blockIdx.x} * block_size + threadIdx.x; index < count;
       index += std::size_t{gridDim.x} * block_size) {
    sum += values[index] * values[index];
  }
  sum = sum_over_block(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One block.
__global__ void finish_clip_factor(float* sums, unsigned count, float max_norm) {
  const float total = sum_over_block(threadIdx.x < count ? sums[threadIdx.x] : 0);
  if (threadIdx.x == 0) sums[0] = clip_factor(total, max_norm);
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

cudaError_t add(cudaStream_t stream, float* sums, const float* values, std::size_t count) {
  return in_parallel(stream, count, Add{sums, values});
}

cudaError_t compress(cudaStream_t stream, const float* values, std::uint16_t* bfloats,
                     std::size_t count) {
  return in_parallel(stream, count, Compress{values, bfloats});
}

cudaError_t expand(cudaStream_t stream, const std::uint16_t* bfloats, float* values,
                   std::size_t count) {
  return in_parallel(stream, count, Expand{bfloats, values});
}

cudaError_t find_clip_factor(cudaStream_t stream, const float* gradients, std::size_t count,
                             float max_norm, float* scratch) {
  static_assert(clip_scratch_size <= block_size);
  constexpr std::size_t least_for_a_block = std::size_t{16} * block_size;
  const std::size_t wanted = count / least_for_a_block + 1;
  const unsigned blocks =
      wanted < clip_scratch_size ? static_cast<unsigned>(wanted) : clip_scratch_size;
  const cudaError_t status = enqueue(stream, sum_squares, blocks, gradients, count, scratch);
  return status != cudaSuccess ? status
                               : enqueue(stream, finish_clip_factor, 1, scratch, blocks, max_norm);
}

cudaError_t adamw(cudaStream_t stream, AdamWState state, std::size_t count, AdamWStep step) {
  return in_parallel(stream, count, AdamW{state, step});
}

}  // namespace ddprun::runtime::launch
