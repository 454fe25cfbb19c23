#pragma once

#include <memory>

#include "rendezvous/protocol/time.hpp"
#include "worker_runtime/collectives/bootstrap.hpp"
#include "worker_runtime/collectives/communicator.hpp"
#include "worker_runtime/context/placement.hpp"
#include "worker_runtime/kernels/device.hpp"
#include "worker_runtime/kernels/kernels.hpp"

namespace ddprun::runtime {

// Later members use earlier ones.
struct Backend {
  std::unique_ptr<Device> device;
  std::unique_ptr<Kernels> kernels;
  std::unique_ptr<Communicator> communicator;
};

struct BackendRequest {
  const Placement* placement = nullptr;
  Bootstrap* bootstrap = nullptr;
  Duration timeout{};  // for any one wait on other ranks
};

// What each back end's module exports. Throws Error.
extern "C" void ddprun_open_backend(const BackendRequest& request, Backend& backend);

}  // namespace ddprun::runtime
