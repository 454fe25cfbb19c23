#pragma once

// The part of libpmix's interface that a server needs. The PMIx standard fixes these layouts and
// numbers, so ddprun builds without its headers.

#include <array>
#include <cstddef>
#include <cstdint>

namespace ddprun::pmix {

using Status = int;
inline constexpr Status success = 0;
inline constexpr Status not_found = -46;
inline constexpr Status not_supported = -47;
inline constexpr Status already_done = -157;  // success, with no callback to follow

inline constexpr std::uint32_t all_ranks = UINT32_MAX - 1;

struct Process {
  std::array<char, 256> world{};
  std::uint32_t rank = 0;
};

enum class Type : std::uint16_t {
  flag = 1,
  text = 3,
  uint16 = 13,
  uint32 = 14,
  info = 24,
  array = 39,
  rank = 40,
};

struct Info {
  std::array<char, 512> key{};
  std::uint32_t directives = 0;
  alignas(8) Type type = Type::flag;
  alignas(8) std::array<std::byte, 24> value{};
};

struct Array {
  Type type = Type::info;
  std::size_t size = 0;
  const Info* items = nullptr;
};

using Done = void (*)(Status, void* request);
using Release = void (*)(void*);
using DoneWithData = void (*)(Status, const char* data, std::size_t size, void* request, Release,
                              void* released);
using DataOfRank = void (*)(Status, char* data, std::size_t size, void* context);

// What libpmix asks of its host. It calls these on a thread of its own.
struct Host {
  Status (*connected)(const Process*, void*, Done, void*) = nullptr;
  Status (*finalized)(const Process*, void*, Done, void*) = nullptr;
  Status (*abort)(const Process*, void*, int code, const char* message, Process*, std::size_t, Done,
                  void*) = nullptr;
  Status (*fence)(const Process*, std::size_t, const Info*, std::size_t, char* data,
                  std::size_t size, DoneWithData, void*) = nullptr;
  Status (*get)(const Process*, const Info*, std::size_t, DoneWithData, void*) = nullptr;
  std::array<void*, 3> names{};
  Status (*spawn)(const Process*, const Info*, std::size_t, const void*, std::size_t, void*,
                  void*) = nullptr;
  std::array<void*, 8> events_and_tools{};
  void (*log)(const Process*, const Info*, std::size_t, const Info*, std::size_t, Done,
              void*) = nullptr;
  void* allocate = nullptr;
  Status (*control)(const Process*, const Process*, std::size_t, const Info*, std::size_t, void*,
                    void*) = nullptr;
  std::array<void*, 64> of_later_versions{};
};

}  // namespace ddprun::pmix
