#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ddprun/buffer.hpp"
#include "ddprun/device.hpp"
#include "worker_runtime/kernels/elements.hpp"

namespace ddprun::runtime {

// Row-major. `rows` and `columns` are those of the operand as it is used, after any transposition.
struct Operand {
  const float* values = nullptr;
  int rows = 0;
  int columns = 0;
  bool transposed = false;

  int stride() const { return transposed ? rows : columns; }
};

// The steps of training, on the device's memory and in the order of the calls. No size is zero.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void clear(float* values, std::size_t count) = 0;

  // Copies the chosen examples into a batch, with pixels scaled to [0, 1].
  virtual void gather(const Examples& examples, const std::int32_t* chosen, int rows, float* inputs,
                      std::uint8_t* labels) = 0;

  virtual void multiply(const Operand& left, const Operand& right, float* product) = 0;
  virtual void add_bias(float* values, const float* bias, int rows, int columns, bool relu) = 0;

  // Turns logits into their gradient, and adds the rows' losses to totals[0] and the number of
  // right answers to totals[1].
  virtual void softmax_cross_entropy(float* logits, const std::uint8_t* labels, int rows,
                                     int classes, float scale, float* totals) = 0;

  virtual void relu_backward(float* gradients, const float* activations, std::size_t count) = 0;
  virtual void sum_rows(const float* values, int rows, int columns, float* sums) = 0;

  virtual void add(float* sums, const float* values, std::size_t count) = 0;
  virtual void compress(const float* values, std::uint16_t* bfloats, std::size_t count) = 0;
  virtual void expand(const std::uint16_t* bfloats, float* values, std::size_t count) = 0;

  // Writes the factor that scales the gradients' norm down to `max_norm` to scratch[0], so that
  // AdamW clips them with no pass of its own and no wait on the host.
  virtual void find_clip_factor(const float* gradients, std::size_t count, float max_norm,
                                float* scratch /* clip_scratch_size */) = 0;
  virtual void adamw(const AdamWState& state, std::size_t count, const AdamWStep& step) = 0;
};

// A copy to the host that goes on beside it. One other thread may call these.
class Download {
 public:
  virtual ~Download() = default;

  virtual bool has_ended() = 0;
  // Once it has: for how long it held up the device's work.
  virtual std::chrono::nanoseconds delay() const = 0;
};

// Every back end's device is one of these.
class ComputeDevice : public Device {
 public:
  virtual Kernels& kernels() = 0;

  // Makes copies with this host memory faster, if it can.
  virtual void pin(void* /*memory*/, std::size_t /*bytes*/) {}
  virtual void unpin(void* /*memory*/) noexcept {}

  // Copies the arrays one after another, as they are after the work that is on the stream now.
  // Null if it has already ended.
  virtual std::unique_ptr<Download> begin_download(char* to_host,
                                                   const std::vector<Buffer>& arrays) {
    for (const Buffer& array : arrays) {
      download(to_host, array.data, array.bytes());
      to_host += array.bytes();
    }
    return nullptr;
  }
};

inline Kernels& kernels_of(Device& device) {
  return dynamic_cast<ComputeDevice&>(device).kernels();
}

}  // namespace ddprun::runtime
