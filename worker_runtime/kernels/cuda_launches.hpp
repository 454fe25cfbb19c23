#pragma once

// Enqueues the CUDA kernels. Their meaning is that of the same names in kernels.hpp. nvcc reads
// this file as C++17.

#include <cstddef>
#include <cstdint>

#include <cuda_runtime_api.h>

#include "elements.hpp"

namespace ddprun::runtime::launch {

cudaError_t gather(cudaStream_t stream, Examples examples, const std::int32_t* chosen, int rows,
                   float* inputs, std::uint8_t* labels);
cudaError_t add_bias(cudaStream_t stream, float* values, const float* bias, int rows, int columns,
                     bool relu);
cudaError_t softmax_cross_entropy(cudaStream_t stream, float* logits, const std::uint8_t* labels,
                                  int rows, int classes, float scale, float* totals);
cudaError_t relu_backward(cudaStream_t stream, float* gradients, const float* activations,
                          std::size_t count);
cudaError_t sum_rows(cudaStream_t stream, const float* values, int rows, int columns, float* sums);
cudaError_t add(cudaStream_t stream, float* sums, const float* values, std::size_t count);
cudaError_t compress(cudaStream_t stream, const float* values, std::uint16_t* bfloats,
                     std::size_t count);
cudaError_t expand(cudaStream_t stream, const std::uint16_t* bfloats, float* values,
                   std::size_t count);
cudaError_t find_clip_factor(cudaStream_t stream, const float* gradients, std::size_t count,
                             float max_norm, float* scratch);
cudaError_t adamw(cudaStream_t stream, AdamWState state, std::size_t count, AdamWStep step);

}  // namespace ddprun::runtime::launch
