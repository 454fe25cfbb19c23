#include "ddprun/gradients.hpp"

#include <cstdint>

#include <fmt/core.h>

#include "worker_runtime/collectives/collective_log.hpp"
#include "worker_runtime/kernels/kernels.hpp"

namespace ddprun {
namespace {

std::vector<std::size_t> offsets_of(const std::vector<std::size_t>& sizes) {
  std::vector<std::size_t> offsets{0};
  for (const std::size_t size : sizes) offsets.push_back(offsets.back() + size);
  return offsets;
}

}  // namespace

Gradients::Gradients(Context& context, const std::vector<std::size_t>& sizes,
                     GradientOptions options)
    : context_(context),
      options_(options),
      offsets_(offsets_of(sizes)),
      values_(context.device(), offsets_.back()),
      accumulated_(context.device(), options.accumulation > 1 ? offsets_.back() : 0),
      compressed_(context.device(), options.compress_to_bfloat16 ? offsets_.back() : 0),
      is_ready_(sizes.size()),
      first_ready_(sizes.size()) {
  if (options.accumulation < 1) throw Error("gradient accumulation must be at least 1");
  std::size_t end = offsets_.back();
  for (std::size_t tensor = sizes.size(); tensor-- > 0;) {
    const std::size_t count = end - offsets_[tensor];
    if (count == 0 || (tensor > 0 && count * sizeof(float) < options.bucket_bytes)) continue;
    buckets_.push_back({offsets_[tensor], count, tensor});
    end = offsets_[tensor];
  }
  context.require_same(
      "gradients",
      fmt::format("{} values in {} buckets, {} passes a step, {}", offsets_.back(), buckets_.size(),
                  options.accumulation, options.compress_to_bfloat16 ? "bfloat16" : "float32"),
      "build the same model with the same options on every rank");
}

void Gradients::check_tensor(std::size_t tensor) const {
  if (tensor >= is_ready_.size())
    throw Error(fmt::format("there is no gradient {}, of {}", tensor, is_ready_.size()));
}

float* Gradients::data(std::size_t tensor) const {
  check_tensor(tensor);
  return values_.data() + offsets_[tensor];
}

// Buckets start in one order on every rank, whatever the order of their tensors.
void Gradients::ready(std::size_t tensor) {
  check_tensor(tensor);
  if (is_ready_[tensor]) throw Error(fmt::format("gradient {} was ready twice in a pass", tensor));
  is_ready_[tensor] = true;
  while (first_ready_ > 0 && is_ready_[first_ready_ - 1]) --first_ready_;
  while (started_ < buckets_.size() && buckets_[started_].first_tensor >= first_ready_)
    start(buckets_[started_++]);
}

void Gradients::start(Bucket& bucket) {
  runtime::Kernels& kernels = runtime::kernels_of(context_.device());
  float* const latest = values_.data() + bucket.first;
  if (options_.accumulation > 1) {
    float* const earlier = accumulated_.data() + bucket.first;
    if (pass_ == 0) kernels.clear(earlier, bucket.count);
    if (pass_ + 1 < options_.accumulation) {
      kernels.add(earlier, latest, bucket.count);
      return;
    }
    kernels.add(latest, earlier, bucket.count);
  }
  Buffer sent(latest, bucket.count);
  if (options_.compress_to_bfloat16) {
    sent = {compressed_.data() + bucket.first, bucket.count};
    kernels.compress(latest, static_cast<std::uint16_t*>(sent.data), bucket.count);
  }
  bucket.work = context_.communicator().all_reduce(sent, options_.reduction);
}

bool Gradients::finish() {
  if (first_ready_ > 0) {
    throw Error(
        fmt::format("gradient {} was not ready at the end of a pass; an unused tensor needs "
                    "zeros and a call of ready() too",
                    first_ready_ - 1));
  }
  is_ready_.assign(is_ready_.size(), false);
  first_ready_ = is_ready_.size();
  started_ = 0;
  if (++pass_ < options_.accumulation) return false;
  pass_ = 0;
  context_.communicator().log_.count_step();
  for (const Bucket& bucket : buckets_) {
    bucket.work.join();
    if (!options_.compress_to_bfloat16) continue;
    runtime::kernels_of(context_.device())
        .expand(&compressed_.data()[bucket.first].bits, values_.data() + bucket.first,
                bucket.count);
  }
  return true;
}

}  // namespace ddprun
