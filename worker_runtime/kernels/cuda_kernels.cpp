#include "worker_runtime/kernels/cuda_kernels.hpp"

#include <cublas_v2.h>
#include <fmt/core.h>

#include "ddprun/error.hpp"
#include "worker_runtime/kernels/cuda_launches.hpp"

namespace ddprun::runtime {
namespace {

void check_cublas(cublasStatus_t status, std::string_view what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(fmt::format("cuBLAS failure in {}: {}", what, cublasGetStatusString(status)));
}

cublasOperation_t use_of(const Operand& operand) {
  return operand.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

class CudaKernels : public Kernels {
 public:
  explicit CudaKernels(const CudaDevice& device) : stream_(device.stream()) {
    check_cublas(cublasCreate(&cublas_), "cublasCreate");
    check_cublas(cublasSetStream(cublas_, stream_), "cublasSetStream");
  }
  CudaKernels(const CudaKernels&) = delete;
  CudaKernels& operator=(const CudaKernels&) = delete;

  ~CudaKernels() override { cublasDestroy(cublas_); }

  void clear(float* values, std::size_t count) override {
    check_cuda(cudaMemsetAsync(values, 0, count * sizeof(float), stream_), "cudaMemsetAsync");
  }

  void gather(const Examples& examples, const std::int32_t* chosen, int rows, float* inputs,
              std::uint8_t* labels) override {
    check_cuda(launch::gather(stream_, examples, chosen, rows, inputs, labels), "gather");
  }

  // cuBLAS is column-major, so it sees each matrix transposed: it gets right' * left' = product'.
  void multiply(const Operand& left, const Operand& right, float* product) override {
    const float one = 1;
    const float zero = 0;
    check_cublas(cublasSgemm(cublas_, use_of(right), use_of(left), right.columns, left.rows,
                             left.columns, &one, right.values, right.stride(), left.values,
                             left.stride(), &zero, product, right.columns),
                 "cublasSgemm");
  }

  void add_bias(float* values, const float* bias, int rows, int columns, bool relu) override {
    check_cuda(launch::add_bias(stream_, values, bias, rows, columns, relu), "add_bias");
  }

  void softmax_cross_entropy(float* logits, const std::uint8_t* labels, int rows, int classes,
                             float scale, float* totals) override {
    check_cuda(launch::softmax_cross_entropy(stream_, logits, labels, rows, classes, scale, totals),
               "softmax_cross_entropy");
  }

  void relu_backward(float* gradients, const float* activations, std::size_t count) override {
    check_cuda(launch::relu_backward(stream_, gradients, activations, count), "relu_backward");
  }

  void sum_rows(const float* values, int rows, int columns, float* sums) override {
    check_cuda(launch::sum_rows(stream_, values, rows, columns, sums), "sum_rows");
  }

  void add(float* sums, const float* values, std::size_t count) override {
    check_cuda(launch::add(stream_, sums, values, count), "add");
  }

  void compress(const float* values, std::uint16_t* bfloats, std::size_t count) override {
    check_cuda(launch::compress(stream_, values, bfloats, count), "compress");
  }

  void expand(const std::uint16_t* bfloats, float* values, std::size_t count) override {
    check_cuda(launch::expand(stream_, bfloats, values, count), "expand");
  }

  void find_clip_factor(const float* gradients, std::size_t count, float max_norm,
                        float* scratch) override {
    check_cuda(launch::find_clip_factor(stream_, gradients, count, max_norm, scratch),
               "find_clip_factor");
  }

  void adamw(const AdamWState& state, std::size_t count, const AdamWStep& step) override {
    check_cuda(launch::adamw(stream_, state, count, step), "adamw");
  }

 private:
  cudaStream_t stream_;
  cublasHandle_t cublas_ = nullptr;
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels(const CudaDevice& device) {
  return std::make_unique<CudaKernels>(device);
}

}  // namespace ddprun::runtime
