#pragma once

#include <cstddef>
#include <cstdint>

#include "ddprun/device.hpp"

namespace ddprun {

enum class DataType { float32, float16, bfloat16, int32, int64 };

// Laid out as CUDA's __half and __nv_bfloat16 are.
struct Float16 {
  std::uint16_t bits = 0;
};
struct BFloat16 {
  std::uint16_t bits = 0;
};

constexpr DataType type_of(const float* /*values*/) { return DataType::float32; }
constexpr DataType type_of(const Float16* /*values*/) { return DataType::float16; }
constexpr DataType type_of(const BFloat16* /*values*/) { return DataType::bfloat16; }
constexpr DataType type_of(const std::int32_t* /*values*/) { return DataType::int32; }
constexpr DataType type_of(const std::int64_t* /*values*/) { return DataType::int64; }

constexpr std::size_t size_of(DataType type) {
  if (type == DataType::int64) return 8;
  return type == DataType::float32 || type == DataType::int32 ? 4 : 2;
}

// Values in the device's memory. It does not own them.
struct Buffer {
  Buffer() = default;
  Buffer(void* values, std::size_t how_many, DataType their_type)
      : data(values), count(how_many), type(their_type) {}

  template <class T>
  Buffer(T* values, std::size_t how_many) : Buffer(values, how_many, type_of(values)) {}

  template <class T>
  Buffer(const DeviceArray<T>& array) : Buffer(array.data(), array.size()) {}

  std::size_t bytes() const { return count * size_of(type); }

  Buffer part(std::size_t first, std::size_t how_many) const {
    return {static_cast<char*>(data) + first * size_of(type), how_many, type};
  }

  void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::float32;
};

}  // namespace ddprun
