#pragma once

#include "launcher/backends/transport.hpp"
#include "launcher/remote/login.hpp"

namespace ddprun {

// The local and ssh transports: a child whose stdin and stdout are the agent's.
Transport::Factory login_transport(const LoginPlan& plan);

}  // namespace ddprun
