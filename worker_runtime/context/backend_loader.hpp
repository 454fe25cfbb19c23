#pragma once

#include "worker_runtime/backends/backend.hpp"

namespace ddprun::runtime {

// NCCL for a worker that was assigned a GPU and Gloo for any other, with no falling back from one
// to the other. Throws Error.
Backend open_backend(const BackendRequest& request);

}  // namespace ddprun::runtime
