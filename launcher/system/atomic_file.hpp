#pragma once

// Files that appear whole or not at all. A string that is returned is the reason for a failure.

#include <string>
#include <string_view>

#include "rendezvous/base/unique_fd.hpp"

namespace ddprun {

// False, with errno set, unless the file is open and takes all the bytes.
bool write_all(const UniqueFd& file, std::string_view bytes);

// A rename would replace /dev/stdout, /dev/null or a FIFO instead of writing to it.
bool must_write_in_place(const std::string& path);

std::string why_unwritable(const std::string& path);
std::string write_atomically(const std::string& path, const std::string& contents);

// Writes over the file `spare` and renames that, which needs no free space on most file systems.
std::string replace_through(const std::string& spare, const std::string& path,
                            const std::string& contents);

}  // namespace ddprun
