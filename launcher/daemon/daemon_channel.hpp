#pragma once

#include <string>
#include <vector>

#include "agent/viewer/job_channel.hpp"
#include "launcher/daemon/daemon_link.hpp"

namespace ddprun {

// A channel to a running job, through the first of these daemons that has a node of it.
JobChannel::Factory daemon_channel(const std::vector<Daemon>& daemons, const std::string& job_id,
                                   const std::string& run);

}  // namespace ddprun
