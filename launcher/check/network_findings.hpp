#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "launcher/check/findings.hpp"

namespace ddprun::check {

// Adds what the links show to the problems and the notes. Returns the nodes that are cut off from
// all others.
std::set<int> judge_network(Findings& findings);

// "9.4 Gbit/s".
std::string rate_text(std::int64_t bytes_per_second);

}  // namespace ddprun::check
