#include "worker_runtime/kernels/cpu_kernels.hpp"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <numeric>

#include <cblas.h>

namespace ddprun::runtime {
namespace {

// The moments of a parameter that gets no gradient decay into denormal numbers, on which many
// processors are a hundred times slower.
class DenormalsFlushed {
#ifdef __SSE__
 public:
  DenormalsFlushed() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  ~DenormalsFlushed() { _MM_SET_FLUSH_ZERO_MODE(before_); }

 private:
  unsigned before_ = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

// The compiler vectorises these loops, and makes a wider copy of each for processors that have
// AVX2. No copy fuses a multiplication with an addition, so ranks on different machines agree.
#ifdef __x86_64__
#define DDPRUN_VECTORISED [[gnu::target_clones("avx2", "default")]]
#else
#define DDPRUN_VECTORISED
#endif

namespace loops {

DDPRUN_VECTORISED void scale_pixels(const std::uint8_t* __restrict pixels, float* __restrict inputs,
                                    std::size_t count) {
  for (std::size_t at = 0; at < count; ++at) inputs[at] = scale_pixel(pixels[at]);
}

DDPRUN_VECTORISED void add_bias(float* values, const float* bias, int count, bool relu) {
  for (int at = 0; at < count; ++at) values[at] = activate(values[at] + bias[at], relu);
}

DDPRUN_VECTORISED void relu_backward(float* gradients, const float* activations,
                                     std::size_t count) {
  for (std::size_t at = 0; at < count; ++at) {
    const float gradient = gradients[at];
    gradients[at] = activations[at] > 0 ? gradient : 0;
  }
}

DDPRUN_VECTORISED void add(float* sums, const float* values, std::size_t count) {
  for (std::size_t at = 0; at < count; ++at) sums[at] += values[at];
}

DDPRUN_VECTORISED void compress(const float* values, std::uint16_t* bfloats, std::size_t count) {
  for (std::size_t at = 0; at < count; ++at) bfloats[at] = to_bfloat16(values[at]);
}

DDPRUN_VECTORISED void expand(const std::uint16_t* bfloats, float* values, std::size_t count) {
  for (std::size_t at = 0; at < count; ++at) values[at] = from_bfloat16(bfloats[at]);
}

// One sum could not be vectorised, since that would change the order of its terms.
DDPRUN_VECTORISED double sum_squares(const float* values, std::size_t count) {
  std::array<double, 16> lanes{};
  std::size_t at = 0;
  for (; at + lanes.size() <= count; at += lanes.size()) {
    for (std::size_t lane = 0; lane < lanes.size(); ++lane)
      lanes[lane] += double{values[at + lane]} * values[at + lane];
  }
  for (; at < count; ++at) lanes[0] += double{values[at]} * values[at];
  return std::accumulate(lanes.begin(), lanes.end(), 0.0);
}

DDPRUN_VECTORISED void adamw(AdamWState state, std::size_t count, AdamWStep step) {
  const float factor = state.clip_factor == nullptr ? 1 : *state.clip_factor;
  for (std::size_t at = 0; at < count; ++at) {
    adamw_update(state.parameters[at], factor * state.gradients[at], state.mean[at],
                 state.variance[at], step);
  }
}

}  // namespace loops

CBLAS_TRANSPOSE use_of(const Operand& operand) {
  return operand.transposed ? CblasTrans : CblasNoTrans;
}

class CpuKernels : public Kernels {
 public:
  void clear(float* values, std::size_t count) override { std::fill_n(values, count, 0.0F); }

  void gather(const Examples& examples, const std::int32_t* chosen, int rows, float* inputs,
              std::uint8_t* labels) override {
    constexpr std::size_t cache_line = 64;
    const std::size_t features = examples.features;
    for (int row = 0; row < rows; ++row) {
      // Shuffled examples lie where the processor does not look ahead.
      for (std::size_t at = 0; row + 1 < rows && at < features; at += cache_line)
        __builtin_prefetch(examples.pixels + chosen[row + 1] * features + at);
      loops::scale_pixels(examples.pixels + chosen[row] * features, inputs + row * features,
                          features);
      labels[row] = examples.labels[chosen[row]];
    }
  }

  void multiply(const Operand& left, const Operand& right, float* product) override {
    // OpenBLAS would clear it too, and more slowly.
    clear(product, static_cast<std::size_t>(left.rows) * right.columns);
    cblas_sgemm(CblasRowMajor, use_of(left), use_of(right), left.rows, right.columns, left.columns,
                1, left.values, left.stride(), right.values, right.stride(), 1, product,
                right.columns);
  }

  void add_bias(float* values, const float* bias, int rows, int columns, bool relu) override {
    for (int row = 0; row < rows; ++row, values += columns)
      loops::add_bias(values, bias, columns, relu);
  }

  void softmax_cross_entropy(float* logits, const std::uint8_t* labels, int rows, int classes,
                             float scale, float* totals) override {
    [[maybe_unused]] const DenormalsFlushed flushed;
    for (int row = 0; row < rows; ++row, logits += classes) {
      const RowScore score = softmax_cross_entropy_row(logits, classes, labels[row], scale);
      totals[0] += score.loss;
      totals[1] += score.is_correct ? 1 : 0;
    }
  }

  void relu_backward(float* gradients, const float* activations, std::size_t count) override {
    loops::relu_backward(gradients, activations, count);
  }

  void sum_rows(const float* values, int rows, int columns, float* sums) override {
    clear(sums, columns);
    for (int row = 0; row < rows; ++row, values += columns) loops::add(sums, values, columns);
  }

  void add(float* sums, const float* values, std::size_t count) override {
    loops::add(sums, values, count);
  }

  void compress(const float* values, std::uint16_t* bfloats, std::size_t count) override {
    loops::compress(values, bfloats, count);
  }

  void expand(const std::uint16_t* bfloats, float* values, std::size_t count) override {
    loops::expand(bfloats, values, count);
  }

  void find_clip_factor(const float* gradients, std::size_t count, float max_norm,
                        float* scratch) override {
    scratch[0] = clip_factor(static_cast<float>(loops::sum_squares(gradients, count)), max_norm);
  }

  void adamw(const AdamWState& state, std::size_t count, const AdamWStep& step) override {
    [[maybe_unused]] const DenormalsFlushed flushed;
    loops::adamw(state, count, step);
  }
};

}  // namespace

std::unique_ptr<Kernels> make_cpu_kernels() { return std::make_unique<CpuKernels>(); }

}  // namespace ddprun::runtime
