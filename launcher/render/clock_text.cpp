#include "launcher/render/clock_text.hpp"

#include <array>
#include <ctime>

#include <fmt/core.h>

namespace ddprun {
namespace {

std::string formatted_time(const std::tm& parts, const char* format) {
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), format, &parts)};
}

}  // namespace

std::string timestamp_text(std::int64_t time) {
  const std::time_t seconds = time / 1000;
  std::tm parts{};
  gmtime_r(&seconds, &parts);
  return fmt::format("{}.{:03}Z", formatted_time(parts, "%FT%T"), time % 1000);
}

std::string local_time_text(std::int64_t time, const char* format) {
  const std::time_t seconds = time / 1000;
  std::tm parts{};
  localtime_r(&seconds, &parts);
  return formatted_time(parts, format);
}

}  // namespace ddprun
