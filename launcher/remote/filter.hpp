#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ddprun {

// Runs a program on this input, and returns its output. It blocks. Throws std::runtime_error, with
// the program's last words, unless it succeeds.
std::string run_filter(const std::vector<std::string>& words, std::string_view input = {});

}  // namespace ddprun
