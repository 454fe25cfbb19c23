#pragma once

#include <cstdint>
#include <random>
#include <utility>
#include <vector>

namespace ddprun::runtime {

// The standard fixes what an engine produces but not what a distribution makes of it. Ranks with
// different standard libraries must still draw the same numbers.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t below(std::uint64_t limit) { return engine_() % limit; }

  // In [-1, 1).
  float symmetric() { return static_cast<float>(engine_() >> 40) * 0x1p-23F - 1; }

  template <class T>
  void shuffle(std::vector<T>& values) {
    for (std::size_t left = values.size(); left > 1; --left)
      std::swap(values[left - 1], values[below(left)]);
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace ddprun::runtime
