#include "worker_runtime/kernels/cpu_kernels.hpp"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>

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

CBLAS_TRANSPOSE use_of(const Operand& operand) {
  return operand.transposed ? CblasTrans : CblasNoTrans;
}

class CpuKernels : public Kernels {
 public:
  void clear(float* values, std::size_t count) override { std::fill_n(values, count, 0.0F); }

  void gather(const Examples& examples, const std::int32_t* chosen, int rows, float* inputs,
              std::uint8_t* labels) override {
    const std::size_t features = examples.features;
    for (int row = 0; row < rows; ++row) {
      const std::uint8_t* const pixels = examples.pixels + chosen[row] * features;
      std::transform(pixels, pixels + features, inputs + row * features, scale_pixel);
      labels[row] = examples.labels[chosen[row]];
    }
  }

  void multiply(const Operand& left, const Operand& right, float* product) override {
    cblas_sgemm(CblasRowMajor, use_of(left), use_of(right), left.rows, right.columns, left.columns,
                1, left.values, left.stride(), right.values, right.stride(), 0, product,
                right.columns);
  }

  void add_bias(float* values, const float* bias, int rows, int columns, bool relu) override {
    for (int row = 0; row < rows; ++row, values += columns) {
      for (int column = 0; column < columns; ++column)
        values[column] = activate(values[column] + bias[column], relu);
    }
  }

  void softmax_cross_entropy(float* logits, const std::uint8_t* labels, int rows, int classes,
                             float scale, float* totals) override {
    for (int row = 0; row < rows; ++row, logits += classes) {
      const RowScore score = softmax_cross_entropy_row(logits, classes, labels[row], scale);
      totals[0] += score.loss;
      totals[1] += score.is_correct ? 1 : 0;
    }
  }

  void relu_backward(float* gradients, const float* activations, std::size_t count) override {
    for (std::size_t at = 0; at < count; ++at)
      gradients[at] = activations[at] > 0 ? gradients[at] : 0;
  }

  void sum_rows(const float* values, int rows, int columns, float* sums) override {
    std::fill_n(sums, columns, 0.0F);
    for (int row = 0; row < rows; ++row, values += columns) {
      for (int column = 0; column < columns; ++column) sums[column] += values[column];
    }
  }

  void adamw(const AdamWState& state, std::size_t count, const AdamWStep& step) override {
    [[maybe_unused]] const DenormalsFlushed flushed;
    const AdamWStep unaliased = step;
    for (std::size_t at = 0; at < count; ++at) {
      adamw_update(state.parameters[at], state.gradients[at], state.mean[at], state.variance[at],
                   unaliased);
    }
  }
};

}  // namespace

std::unique_ptr<Kernels> make_cpu_kernels() { return std::make_unique<CpuKernels>(); }

}  // namespace ddprun::runtime
