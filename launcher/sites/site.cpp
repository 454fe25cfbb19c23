#include "launcher/sites/site.hpp"

#include <fmt/core.h>

#include "launcher/options/usage_error.hpp"

namespace ddprun {

std::optional<Setting> Surroundings::setting(const char* name) const {
  const std::string value = variable(name).value_or("");
  if (value.empty()) return std::nullopt;
  return Setting{value, name};
}

Setting Surroundings::need(const char* name, const Setting& because) const {
  if (const std::optional<Setting> found = setting(name)) return *found;
  throw UsageError(
      fmt::format("{} is set, but {} is not; pass it on to ddprun too, or use --standalone for "
                  "this node alone",
                  because.source, name));
}

}  // namespace ddprun
