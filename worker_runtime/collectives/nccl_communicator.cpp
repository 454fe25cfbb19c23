#include "worker_runtime/collectives/nccl_communicator.hpp"

#include <exception>

#include <fmt/core.h>
#include <nccl.h>

#include "worker_runtime/context/error.hpp"

namespace ddprun::runtime {
namespace {

void check_nccl(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  // The result alone says little ("unhandled system error"); the last warning says what happened.
  throw Error(fmt::format("NCCL failure in {}: {}: {}", what, ncclGetErrorString(result),
                          ncclGetLastError(nullptr)),
              result == ncclRemoteError ? Blame::lost_peer : Blame::unknown);
}

// The id names a listener inside rank 0, which therefore makes it.
ncclUniqueId share_id(const BackendRequest& request) {
  ncclUniqueId id{};
  if (request.placement->rank != 0) {
    request.bootstrap->fetch(0, "NCCL id").copy(id.internal, sizeof(id.internal));
    return id;
  }
  check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
  if (request.placement->world_size > 1)
    request.bootstrap->post("NCCL id", {id.internal, sizeof(id.internal)});
  return id;
}

// The communicator is non-blocking, so that no call can hang. In return, each call must have
// settled before the next one, and before any work that depends on it is enqueued.
class NcclCommunicator : public Communicator {
 public:
  NcclCommunicator(const BackendRequest& request, CudaDevice& device)
      : device_(device), token_(device, 1) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const Placement& placement = *request.placement;
    settle(ncclCommInitRankConfig(&communicator_, placement.world_size, share_id(request),
                                  placement.rank, &config),
           "initialisation");
    device_.watch_while_waiting([this] { has_settled("a collective"); });
  }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  ~NcclCommunicator() override {
    try {
      device_.wait();
      settle(ncclCommFinalize(communicator_), "ncclCommFinalize");
      ncclCommDestroy(communicator_);
    } catch (const std::exception&) {
      ncclCommAbort(communicator_);
    }
    device_.watch_while_waiting(nullptr);
  }

  void all_reduce_sum(float* values, std::size_t count) override {
    settle(
        ncclAllReduce(values, values, count, ncclFloat32, ncclSum, communicator_, device_.stream()),
        "all-reduce");
  }

  void broadcast(float* values, std::size_t count, int root) override {
    settle(ncclBroadcast(values, values, count, ncclFloat32, root, communicator_, device_.stream()),
           "broadcast");
  }

  void barrier() override {
    all_reduce_sum(token_.data(), 1);
    device_.wait();
  }

 private:
  void settle(ncclResult_t result, std::string_view what) const {
    check_nccl(result, what);
    device_.wait_until([&] { return has_settled(what); }, what);
  }

  bool has_settled(std::string_view what) const {
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(communicator_, &state), what);
    check_nccl(state, what);
    return state == ncclSuccess;
  }

  CudaDevice& device_;
  DeviceArray<float> token_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<Communicator> connect_nccl(const BackendRequest& request, CudaDevice& device) {
  return std::make_unique<NcclCommunicator>(request, device);
}

}  // namespace ddprun::runtime
