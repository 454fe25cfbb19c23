#pragma once

#include <cstdint>
#include <string>

namespace ddprun {

// These take milliseconds since 1970.

// "2026-12-31T19:12:24.123Z", as RFC 3339 has it.
std::string timestamp_text(std::int64_t time);
// In this machine's time zone, and in strftime's format.
std::string local_time_text(std::int64_t time, const char* format = "%F %T");

}  // namespace ddprun
