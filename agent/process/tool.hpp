#pragma once

// Finding and running other programs.

#include <optional>
#include <string>
#include <vector>

#include "rendezvous/base/time.hpp"

namespace ddprun {

bool is_runnable(const std::string& path);

// As a shell would find it. `sbatch --export=NONE` leaves no PATH, so there is a default.
std::optional<std::string> find_on_path(const std::string& name,
                                        const std::optional<std::string>& path);

// This process's variables, as NAME=VALUE.
std::vector<std::string> environment_entries();

// Nothing if the deadline comes first.
std::optional<std::string> read_until_closed(int fd, TimePoint deadline);

// What the program printed, if it is on PATH and succeeded in time. It blocks.
std::optional<std::string> run_tool(const std::vector<std::string>& words, TimePoint deadline);

}  // namespace ddprun
