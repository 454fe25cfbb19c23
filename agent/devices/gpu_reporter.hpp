#pragma once

#include <string>
#include <vector>

namespace ddprun {

inline constexpr const char* gpu_reporter_word = "--report-gpus";

// The body of the child process that follows GPUs through NVML for as long as a job runs. It takes
// an interval in milliseconds, then UUIDs, and prints lines in which N is a place among those:
//
//   xid N CODE | ecc N NEW_ERRORS | lost N | user N PID | end   (the users of one round come first)
int run_gpu_reporter(const std::vector<std::string>& arguments);

}  // namespace ddprun
