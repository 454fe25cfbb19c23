#pragma once

#include <vector>

namespace ddprun {

// The stop signals and those that ddprun passes on. Any that it was started ignoring stay ignored,
// as under nohup.
std::vector<int> signals_to_watch(std::vector<int> stop_signals);

// From now on the signal arrives as SIGTERM, unless it is ignored or watched for itself.
void take_as_sigterm(int signal);

// A write to a closed pipe or past a size limit then fails, instead of ending the process.
void survive_failed_writes();

}  // namespace ddprun
