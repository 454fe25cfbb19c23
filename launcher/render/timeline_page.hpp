#pragma once

#include <string>

#include "launcher/history/job_history.hpp"

namespace ddprun {

// One HTML page, with no script and no outside resource, on a job that has lasted for `length`.
std::string timeline_page(const JobHistory& history, const std::string& id, Duration length,
                          bool is_running);

}  // namespace ddprun
