#pragma once

#include <memory>

#include "worker_runtime/backends/backend.hpp"

namespace ddprun::runtime {

std::unique_ptr<Communicator> connect_gloo(const BackendRequest& request);

}  // namespace ddprun::runtime
