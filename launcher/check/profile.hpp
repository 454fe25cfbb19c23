#pragma once

#include "launcher/check/messages.hpp"

namespace ddprun::check {

// What this machine has: all but the ranks, the door and the libraries. It forks, so it must come
// before any thread.
Profile profile_machine();

}  // namespace ddprun::check
