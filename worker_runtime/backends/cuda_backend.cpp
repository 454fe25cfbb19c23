#include "worker_runtime/backends/backend.hpp"
#include "worker_runtime/collectives/nccl_communicator.hpp"
#include "worker_runtime/kernels/cuda_device.hpp"
#include "worker_runtime/kernels/cuda_kernels.hpp"

namespace ddprun::runtime {

extern "C" void ddprun_open_backend(const BackendRequest& request, Backend& backend) {
  auto owned = std::make_unique<CudaDevice>(*request.placement, request.timeout);
  CudaDevice& device = *owned;
  backend.device = std::move(owned);
  backend.kernels = make_cuda_kernels(device);
  backend.communicator = connect_nccl(request, device);
}

}  // namespace ddprun::runtime
