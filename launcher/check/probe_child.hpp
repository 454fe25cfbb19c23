#pragma once

#include <string>
#include <vector>

#include "launcher/check/messages.hpp"

namespace ddprun::check {

// Runs the bundled `probe`, and kills it at the deadline. `words` begin with its path.
Answer run_probe(const std::vector<std::string>& words, const std::vector<std::string>& variables,
                 Duration patience);

}  // namespace ddprun::check
