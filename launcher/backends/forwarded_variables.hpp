#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ddprun {

// Before a name in an order's environment: the value is for nodes that have none of their own.
inline constexpr std::string_view unless_set_prefix = "DDPRUN_UNLESS_SET_";

// Whether a variable is sent to other machines. Those that describe this machine or login are not.
bool travels(std::string_view name);

// Sets each NAME=VALUE of --env in this process. A bare NAME must be set already. Throws
// UsageError.
void apply_variables(const std::vector<std::string>& given);

// The entries of this process's environment that travel, or that --env names.
std::vector<std::string> travelling_variables(const std::vector<std::string>& given);

}  // namespace ddprun
