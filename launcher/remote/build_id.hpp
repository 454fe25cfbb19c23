#pragma once

#include <string>

namespace ddprun {

// Tells this build of ddprun from every other, in hex.
std::string build_id();

}  // namespace ddprun
