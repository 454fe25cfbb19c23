#pragma once

#include <string>

#include "agent/lifecycle/node_events.hpp"

namespace ddprun {

// One line on what the node called `host` waits for, or has given up on.
std::string node_event_text(const NodeEvent& event, const std::string& host);

}  // namespace ddprun
