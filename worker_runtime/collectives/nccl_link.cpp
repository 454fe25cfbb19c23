#include "worker_runtime/collectives/nccl_link.hpp"

#include <array>
#include <future>
#include <thread>
#include <utility>

#include <fmt/core.h>

namespace ddprun::runtime {
namespace {

constexpr Duration time_to_abort = 2s;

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

ncclDataType_t nccl_type(const Buffer& buffer) {
  constexpr std::array types{ncclFloat32, ncclFloat16, ncclBfloat16, ncclInt32, ncclInt64};
  return types.at(static_cast<std::size_t>(buffer.type));
}

ncclRedOp_t nccl_reduction(Reduction reduction) {
  constexpr std::array reductions{ncclSum, ncclAvg, ncclMin, ncclMax};
  return reductions.at(static_cast<std::size_t>(reduction));
}

}  // namespace

NcclLink::NcclLink(const BackendRequest& request, CudaDevice& device)
    : device_(device), world_size_(request.placement->world_size), token_(device, 1) {
  // This variable would override the setting, and with it every deadline.
  unsetenv("NCCL_COMM_BLOCKING");
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  try {
    settle(ncclCommInitRankConfig(&communicator_, world_size_, share_id(request),
                                  request.placement->rank, &config),
           "initialisation");
  } catch (const Error&) {
    abort();
    throw;
  }
}

NcclLink::~NcclLink() {
  if (communicator_ == nullptr) return;
  try {
    settle(ncclCommFinalize(communicator_), "ncclCommFinalize");
    ncclCommDestroy(communicator_);
  } catch (const std::exception&) {
    abort();
  }
}

// Aborting can itself block. Then nothing that waits for the whole GPU is safe any more.
void NcclLink::abort() {
  if (communicator_ == nullptr) return;
  std::packaged_task<void()> task(
      [doomed = std::exchange(communicator_, nullptr)] { ncclCommAbort(doomed); });
  const std::future<void> aborted = task.get_future();
  std::thread(std::move(task)).detach();
  if (aborted.wait_for(time_to_abort) != std::future_status::ready) device_.give_up();
}

void NcclLink::enqueue(const Operation& operation, cudaStream_t stream) {
  settle(launch(operation, stream), operation.name());
}

ncclResult_t NcclLink::launch(const Operation& operation, cudaStream_t stream) const {
  const Buffer& in = operation.input;
  const Buffer& out = operation.output;
  const ncclDataType_t type = nccl_type(in);
  const ncclRedOp_t reduction = nccl_reduction(operation.reduction);
  switch (operation.kind) {
    case Operation::Kind::all_reduce:
      return ncclAllReduce(in.data, out.data, in.count, type, reduction, communicator_, stream);
    case Operation::Kind::broadcast:
      return ncclBroadcast(in.data, out.data, in.count, type, operation.source, communicator_,
                           stream);
    case Operation::Kind::all_gather:
      return ncclAllGather(in.data, out.data, in.count, type, communicator_, stream);
    case Operation::Kind::reduce_scatter:
      return ncclReduceScatter(in.data, out.data, out.count, type, reduction, communicator_,
                               stream);
    case Operation::Kind::barrier:
      return ncclAllReduce(token_.data(), token_.data(), 1, ncclFloat32, ncclSum, communicator_,
                           stream);
    default: return launch_transfers(operation, stream);
  }
}

// ncclAlltoAll came only with 2.28.
ncclResult_t NcclLink::launch_transfers(const Operation& operation, cudaStream_t stream) const {
  ncclResult_t first_error = ncclSuccess;
  const auto add = [&](auto call, const Buffer& buffer, int peer) {
    if (buffer.count == 0 || first_error != ncclSuccess) return;
    const ncclResult_t result =
        call(buffer.data, buffer.count, nccl_type(buffer), peer, communicator_, stream);
    if (result != ncclInProgress) first_error = result;
  };
  check_nccl(ncclGroupStart(), "ncclGroupStart");
  if (operation.kind == Operation::Kind::transfer) {
    add(ncclSend, operation.input, operation.destination);
    add(ncclRecv, operation.output, operation.source);
  } else {
    const std::size_t count = operation.input.count / world_size_;
    for (int peer = 0; peer < world_size_; ++peer) {
      add(ncclSend, operation.input.part(peer * count, count), peer);
      add(ncclRecv, operation.output.part(peer * count, count), peer);
    }
  }
  const ncclResult_t result = ncclGroupEnd();
  return first_error == ncclSuccess ? result : first_error;
}

void NcclLink::settle(ncclResult_t result, std::string_view what) const {
  check_nccl(result, what);
  device_.poll_until([&] { return has_settled(what); }, what);
}

bool NcclLink::has_settled(std::string_view what) const {
  ncclResult_t state = ncclSuccess;
  check_nccl(ncclCommGetAsyncError(communicator_, &state), what);
  check_nccl(state, what);
  return state == ncclSuccess;
}

}  // namespace ddprun::runtime
