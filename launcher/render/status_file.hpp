#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "launcher/options/job_spec.hpp"

namespace ddprun {

// Fits a verdict's text into that many bytes. Evidence goes first, from the top of the longest run
// of it, because a traceback's last lines say the most.
std::string fit_status(std::string_view text, std::size_t most_bytes);

// What the file should hold, given what it has. ddprun's earlier text goes, and the program's
// stays. A failure follows that if there is room; a success does not, since a tool may parse the
// file.
std::string merge_status(const StatusFile& file, std::string_view present, std::string_view text,
                         bool is_success);

// Leaves the text where the site will show it. Returns the reason for a failure; it is none that
// the site has not provided the place.
std::string write_status(const StatusFile& file, std::string_view text, bool is_success = false);

}  // namespace ddprun
