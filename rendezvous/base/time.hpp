#pragma once

#include <chrono>
#include <cstdint>

namespace ddprun {

// Wall clocks differ between nodes and jump, so no decision uses one.
using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using Duration = Clock::duration;

using namespace std::chrono_literals;

inline constexpr TimePoint never = TimePoint::max();

// Milliseconds since 1970, only to be shown.
inline std::int64_t wall_clock() {
  return std::chrono::system_clock::now().time_since_epoch() / 1ms;
}

// How long a process was kept from running past the time at which it meant to wake. That time
// says nothing about its peers, so it must not count as their silence.
inline Duration overslept(TimePoint planned_wake, TimePoint now) {
  constexpr Duration ordinary_delay = 250ms;
  return now > planned_wake && now - planned_wake > ordinary_delay ? now - planned_wake : 0s;
}

}  // namespace ddprun
