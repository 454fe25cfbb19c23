// usage: kernels
// Runs each kernel on this rank's GPU and on the CPU, with awkward sizes, and compares the results.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>

#include <fmt/core.h>

#include "worker_runtime/context/backend_loader.hpp"
#include "worker_runtime/context/membership.hpp"
#include "worker_runtime/training/random.hpp"

namespace {

using namespace ddprun;
using namespace ddprun::runtime;
using Floats = std::vector<float>;

// The same numbers on whichever device it is given.
struct Bench {
  explicit Bench(Device& its_device) : device(its_device), kernels(kernels_of(its_device)) {}

  DeviceArray<float> floats(std::size_t count, float scale = 1) {
    Floats values(count);
    for (float& value : values) value = scale * random.symmetric();
    return {device, values};
  }

  template <class T>
  DeviceArray<T> below(std::size_t count, int limit) {
    std::vector<T> values(count);
    for (T& value : values) value = static_cast<T>(random.below(limit));
    return {device, values};
  }

  template <class... Arrays>
  static Floats results(const Arrays&... arrays) {
    Floats all;
    (std::ranges::copy(arrays.download(), std::back_inserter(all)), ...);
    return all;
  }

  Device& device;
  Kernels& kernels;
  Random random{17};
};

using Case = std::function<Floats(Bench&, int rows, int columns, std::size_t count)>;

Floats gather(Bench& on, int rows, int columns, std::size_t count) {
  const auto pixels = on.below<std::uint8_t>(std::size_t{9} * columns, 256);
  const auto labels = on.below<std::uint8_t>(9, 10);
  const auto chosen = on.below<std::int32_t>(rows, 9);
  const DeviceArray<float> inputs(on.device, count);
  const DeviceArray<std::uint8_t> found(on.device, rows);
  on.kernels.gather({pixels.data(), labels.data(), columns}, chosen.data(), rows, inputs.data(),
                    found.data());
  return Bench::results(inputs, found);
}

Floats multiply(Bench& on, int rows, int columns, std::size_t count) {
  constexpr int depth = 7;
  const auto left = on.floats(std::size_t{depth} * rows);
  const auto right = on.floats(std::size_t{depth} * columns);
  const auto products = on.floats(4 * count);
  for (int form = 0; form < 4; ++form) {
    on.kernels.multiply({left.data(), rows, depth, form % 2 == 1},
                        {right.data(), depth, columns, form / 2 == 1},
                        products.data() + form * count);
  }
  return Bench::results(products);
}

Floats bias_and_activation(Bench& on, int rows, int columns, std::size_t count) {
  const auto plain = on.floats(count);
  const auto active = on.floats(count);
  const auto bias = on.floats(columns);
  on.kernels.add_bias(plain.data(), bias.data(), rows, columns, false);
  on.kernels.add_bias(active.data(), bias.data(), rows, columns, true);
  on.kernels.relu_backward(plain.data(), active.data(), count);
  on.kernels.sum_rows(plain.data(), rows, columns, bias.data());
  return Bench::results(plain, active, bias);
}

// Logits this large overflow unless the peak is taken off first.
Floats softmax(Bench& on, int rows, int columns, std::size_t count) {
  const auto logits = on.floats(count, 100);
  const auto labels = on.below<std::uint8_t>(rows, std::min(columns, 256));
  const auto totals = on.floats(2);
  on.kernels.softmax_cross_entropy(logits.data(), labels.data(), rows, columns, 0.5F,
                                   totals.data());
  return Bench::results(logits, totals);
}

Floats accumulate_and_compress(Bench& on, int /*rows*/, int /*columns*/, std::size_t count) {
  const auto sums = on.floats(count);
  const auto values = on.floats(count);
  const DeviceArray<std::uint16_t> bfloats(on.device, count);
  on.kernels.add(sums.data(), values.data(), count);
  on.kernels.compress(sums.data(), bfloats.data(), count);
  on.kernels.expand(bfloats.data(), values.data(), count);
  on.kernels.clear(sums.data(), count / 2);
  return Bench::results(sums, values, bfloats);
}

Floats clipped_adamw(Bench& on, int /*rows*/, int /*columns*/, std::size_t count) {
  const auto parameters = on.floats(count);
  const auto gradients = on.floats(count);
  const DeviceArray<float> mean(on.device, count);
  const DeviceArray<float> variance(on.device, count);
  const DeviceArray<float> scratch(on.device, clip_scratch_size);
  Floats factors;
  for (const float max_norm : {0.0F, 0.1F, 1e6F}) {
    if (max_norm > 0)
      on.kernels.find_clip_factor(gradients.data(), count, max_norm, scratch.data());
    on.kernels.adamw({parameters.data(), gradients.data(), mean.data(), variance.data(),
                      max_norm > 0 ? scratch.data() : nullptr},
                     count, {0.01F, 0.9F, 0.999F, 1e-8F, 0.1F, 10, 31.6F});
    factors.push_back(1000 * scratch.download().front());
  }
  return Bench::results(parameters, mean, variance, DeviceArray<float>(on.device, factors));
}

void compare(const char* name, const Case& run, Device& gpu, Device& cpu) {
  for (const auto& [rows, columns] : {std::pair(1, 1), {3, 10}, {257, 33}, {32, 256}, {600, 31}}) {
    Bench on_gpu(gpu);
    Bench on_cpu(cpu);
    const std::size_t count = static_cast<std::size_t>(rows) * columns;
    const Floats found = run(on_gpu, rows, columns, count);
    const Floats expected = run(on_cpu, rows, columns, count);
    for (std::size_t at = 0; at < expected.size(); ++at) {
      if (std::abs(found.at(at) - expected[at]) <= 1e-5F * (1 + std::abs(expected[at]))) continue;
      throw Error(fmt::format("{} of {} x {} gives {} at {}, and its reference {}", name, rows,
                              columns, found[at], at, expected[at]));
    }
  }
  fmt::print("{} matches its reference\n", name);
}

}  // namespace

int main() {
  return run_worker([](Context& context) {
    if (!context.has_gpu()) throw Error("this rank has no GPU");
    context.connect();
    Membership host({});
    host.connect(60s);
    for (const auto& [name, run] : {std::pair<const char*, Case>("gather", gather),
                                    {"multiply", multiply},
                                    {"bias and activation", bias_and_activation},
                                    {"softmax with cross-entropy", softmax},
                                    {"accumulation and compression", accumulate_and_compress},
                                    {"clipping and AdamW", clipped_adamw}}) {
      compare(name, run, context.device(), host.device());
    }
  });
}
