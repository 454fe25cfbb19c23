#pragma once

// The arithmetic of the kernels, for one element or one row. The CPU's loops and the GPU's threads
// both call it, so the two cannot drift apart. nvcc reads this file as C++17.

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define DDPRUN_HOST_DEVICE __host__ __device__
#else
#define DDPRUN_HOST_DEVICE
#endif

namespace ddprun::runtime {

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
