#pragma once

// A key file holds 64 hexadecimal digits. Both functions throw UsageError, and never show the key.

#include <string>

#include "launcher/cli/command_line.hpp"

namespace ddprun {

std::string read_key_file(const Setting& file);

// Never over an existing file. It makes the folder if need be.
void write_new_key(const std::string& path);

}  // namespace ddprun
