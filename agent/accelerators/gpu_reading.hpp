#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <type_traits>

#include "rendezvous/base/text.hpp"

namespace ddprun {

struct GpuProcess {
  int pid = 0;              // as the host numbers it, also inside a container
  std::uint64_t bytes = 0;  // zero if the driver does not say
};

// A GPU's state in an NVSwitch fabric.
struct FabricReading {
  enum class State { none, joining, joined, failed } state = State::none;
  bool is_unhealthy = false;
  bool is_limited = false;  // in its bandwidth
};

// What the driver says of one GPU's health at one moment. Whatever a GPU or an older driver cannot
// tell keeps its default, which never raises an alarm.
struct GpuReading {
  bool is_lost = false;
  std::optional<int> recovery_action;       // as the vendor numbers them; 0 is none
  std::optional<std::uint64_t> ecc_errors;  // uncorrected ones, since the driver was loaded
  bool remapping_is_pending = false;
  bool remapping_has_failed = false;
  std::optional<int> working_links;  // NVLinks that are active or asleep
  FabricReading fabric;
  std::uint64_t clock_reasons = 0;  // the vendor's bits for why the clocks are held down
  std::optional<int> busy_percent;
  std::optional<std::uint64_t> used_memory;
};

// A reading passes only between processes of the same program, so its bytes can go as they are.
static_assert(std::is_trivially_copyable_v<GpuReading>);

inline std::string reading_text(const GpuReading& reading) {
  return to_hex({reinterpret_cast<const char*>(&reading), sizeof(reading)});
}

inline GpuReading parse_reading(std::string_view text) {
  GpuReading reading;
  const std::string bytes = from_hex(text).value_or("");
  if (bytes.size() == sizeof(reading)) std::memcpy(&reading, bytes.data(), sizeof(reading));
  return reading;
}

}  // namespace ddprun
