#pragma once

// A key file holds 64 hexadecimal digits. Errors are UsageErrors, and never show the key.

#include <string>

#include "launcher/options/option.hpp"

namespace ddprun {

// One that everyone can read is refused, unless `is_private`: no other user sees the file at all.
std::string read_key_file(const Setting& file, bool is_private = false);

// Writes a new key, creating the folder if needed. Never overwrites a file.
void write_new_key(const std::string& path);

// Whether other accounts than this one are meant to read it.
bool is_shared_key(const std::string& path);

// The key at that path, made on first use, which nodes share if they share the user's home. Empty
// if it cannot be had, or is not this user's alone. May block.
std::string home_secret(const std::string& path);

}  // namespace ddprun
