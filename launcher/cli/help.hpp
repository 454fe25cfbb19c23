#pragma once

#include <string>

namespace ddprun {

// One screen: examples, the common options, and the names of the others.
std::string short_help();

std::string full_help();

}  // namespace ddprun
