#include "worker_runtime/collectives/host_reductions.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "worker_runtime/kernels/elements.hpp"

namespace ddprun::runtime {
namespace {

float widen(Float16 value) { return static_cast<float>(std::bit_cast<_Float16>(value.bits)); }
float widen(BFloat16 value) { return from_bfloat16(value.bits); }
template <class T>
T widen(T value) {
  return value;
}

template <class T, class Wide>
T narrow(Wide value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {std::bit_cast<std::uint16_t>(static_cast<_Float16>(value))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {to_bfloat16(value)};
  } else {
    return value;
  }
}

// Integers wrap around, as they do on a GPU.
template <Reduction How, class Wide>
Wide reduced(Wide left, Wide right) {
  if constexpr (How == Reduction::min) {
    return std::min(left, right);
  } else if constexpr (How == Reduction::max) {
    return std::max(left, right);
  } else if constexpr (std::is_integral_v<Wide>) {
    using Unsigned = std::make_unsigned_t<Wide>;
    return static_cast<Wide>(static_cast<Unsigned>(left) + static_cast<Unsigned>(right));
  } else {
    return left + right;
  }
}

template <class T, Reduction How>
void combine(void* results, const void* left, const void* right, std::size_t count) {
  // Results replace an operand, which the compiler would take for a reason not to vectorise.
#pragma omp simd
  for (std::size_t at = 0; at < count; ++at) {
    static_cast<T*>(results)[at] = narrow<T>(reduced<How>(widen(static_cast<const T*>(left)[at]),
                                                          widen(static_cast<const T*>(right)[at])));
  }
}

template <class Visit>
auto with_type(DataType type, Visit visit) {
  switch (type) {
    case DataType::float16: return visit(Float16{});
    case DataType::bfloat16: return visit(BFloat16{});
    case DataType::int32: return visit(std::int32_t{});
    case DataType::int64: return visit(std::int64_t{});
    default: return visit(float{});
  }
}

void divide(const Buffer& values, int divisor, bool integers) {
  with_type(values.type, [&]<class T>(T) {
    T* const first = static_cast<T*>(values.data);
    if (std::is_integral_v<T> != integers) return;
    std::transform(first, first + values.count, first, [divisor](T value) {
      return narrow<T>(widen(value) / static_cast<decltype(widen(value))>(divisor));
    });
  });
}

}  // namespace

Combine combiner(DataType type, Reduction reduction) {
  return with_type(type, [reduction]<class T>(T) -> Combine {
    if (reduction == Reduction::min) return combine<T, Reduction::min>;
    return reduction == Reduction::max ? combine<T, Reduction::max> : combine<T, Reduction::sum>;
  });
}

void before_reducing(const Buffer& values, Reduction reduction, int world_size) {
  if (reduction == Reduction::average) divide(values, world_size, false);
}

void after_reducing(const Buffer& values, Reduction reduction, int world_size) {
  if (reduction == Reduction::average) divide(values, world_size, true);
}

}  // namespace ddprun::runtime
