#pragma once

// Files that appear whole or not at all. Both functions return the reason for a failure, or
// nothing.

#include <string>

namespace ddprun {

std::string why_unwritable(const std::string& path);
std::string write_atomically(const std::string& path, const std::string& contents);

}  // namespace ddprun
