#pragma once

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "launcher/history/job_history.hpp"

namespace ddprun {

inline constexpr std::array<std::pair<TimeUse, const char*>, 5> time_use_words{
    {{TimeUse::training, "training"},
     {TimeUse::start_up, "start-up"},
     {TimeUse::stall, "stalls"},
     {TimeUse::recovery, "recovery"},
     {TimeUse::redone, "redone steps"}}};

// "4m 12s (7%)".
std::string share_text(Duration part, Duration whole);
// Redone steps are known only from a resume.
bool knows_of(const JobHistory& history, TimeUse use);
// "gpu01, gpu02 and 6 more".
std::string hosts_text(const JobHistory& history, const JobHistory::Attempt& attempt);
// How the attempt ended, in one line.
std::string ending_text(const JobHistory& history, const JobHistory::Attempt& attempt,
                        bool is_running);
// What the figures leave out, in sentences.
std::vector<std::string> unknowns_of(const JobHistory& history, bool is_running);

// The lines of `ddprun status` on a job that has lasted for `length`.
std::string history_summary(const JobHistory& history, Duration length, bool is_running);

}  // namespace ddprun
