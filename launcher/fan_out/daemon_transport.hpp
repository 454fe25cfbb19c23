#pragma once

#include "launcher/daemon/daemon_link.hpp"
#include "launcher/fan_out/transport.hpp"

namespace ddprun {

// `start` is complete but for its order.
Transport::Factory daemon_transport(const Daemon& daemon, const service::Start& start);

}  // namespace ddprun
