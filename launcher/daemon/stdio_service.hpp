#pragma once

#include "launcher/daemon/job_service.hpp"

namespace ddprun {

// Serves one request on stdin and stdout, which is how a login stands in for a daemon.
void serve_on_stdio(const JobService::Setup& setup);

}  // namespace ddprun
