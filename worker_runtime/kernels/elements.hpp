#pragma once

// The arithmetic of the kernels, for one element or one row. The CPU's loops and the GPU's threads
// both call it, so the two cannot drift apart. nvcc reads this file as C++17.

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define DDPRUN_HOST_DEVICE __host__ __device__
#else
#define DDPRUN_HOST_DEVICE
#endif

namespace ddprun::runtime {

inline constexpr unsigned clip_scratch_size = 64;

struct AdamWStep {
  float learning_rate = 0;
  float beta1 = 0;
  float beta2 = 0;
  float epsilon = 0;
  float weight_decay = 0;
  float first_correction = 1;   // 1 / (1 - beta1^step)
  float second_correction = 1;  // 1 / sqrt(1 - beta2^step)
};

struct AdamWState {
  float* parameters = nullptr;
  const float* gradients = nullptr;
  float* mean = nullptr;
  float* variance = nullptr;
  const float* clip_factor = nullptr;  // one value, if the gradients are to be scaled
};

struct Examples {
  const std::uint8_t* pixels = nullptr;
  const std::uint8_t* labels = nullptr;
  int features = 0;
};

struct RowScore {
  float loss = 0;
  bool is_correct = false;
};

DDPRUN_HOST_DEVICE inline float scale_pixel(std::uint8_t pixel) {
  return static_cast<float>(pixel) * (1.0F / 255);
}

DDPRUN_HOST_DEVICE inline float activate(float value, bool relu) {
  return relu && value < 0 ? 0 : value;
}

// Rounds to the nearest, and to even in a tie. A NaN stays one.
DDPRUN_HOST_DEVICE inline std::uint16_t to_bfloat16(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<std::uint16_t>(
      (is_nan ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16 & 1U)) >> 16);
}

DDPRUN_HOST_DEVICE inline float from_bfloat16(std::uint16_t half) {
  const std::uint32_t bits = static_cast<std::uint32_t>(half) << 16;
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// As torch.nn.utils.clip_grad_norm_ has it.
DDPRUN_HOST_DEVICE inline float clip_factor(float sum_of_squares, float max_norm) {
  const float factor = max_norm / (sqrtf(sum_of_squares) + 1e-6F);
  return factor > 1 ? 1 : factor;
}

DDPRUN_HOST_DEVICE inline void adamw_update(float& parameter, float gradient, float& mean,
                                            float& variance, const AdamWStep& step) {
  mean = step.beta1 * mean + (1 - step.beta1) * gradient;
  variance = step.beta2 * variance + (1 - step.beta2) * gradient * gradient;
  const float direction =
      mean * step.first_correction / (sqrtf(variance) * step.second_correction + step.epsilon);
  parameter -= step.learning_rate * (direction + step.weight_decay * parameter);
}

// Replaces one row of logits with the gradient of `scale` times its cross-entropy.
DDPRUN_HOST_DEVICE inline RowScore softmax_cross_entropy_row(float* logits, int classes, int label,
                                                             float scale) {
  int best = 0;
  for (int index = 1; index < classes; ++index) best = logits[index] > logits[best] ? index : best;
  const float peak = logits[best];
  float total = 0;
  for (int index = 0; index < classes; ++index) total += expf(logits[index] - peak);
  const RowScore score{logf(total) + peak - logits[label], best == label};
  for (int index = 0; index < classes; ++index) {
    logits[index] = scale * (expf(logits[index] - peak) / total - (index == label ? 1.0F : 0.0F));
  }
  return score;
}

}  // namespace ddprun::runtime
