// A non-blocking NCCL that moves real data between processes. Calls that do not match hang.
//
// Its faults: init-hang, init-error, abort-hang, hang-at-N and error-at-N (this rank's Nth
// operation), wrong-sums, and needs-VARIABLE, which hangs between ranks unless that is set.

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <filesystem>
#include <utility>

#include "machine.hpp"
#include "mailboxes.hpp"
#include "nccl_arithmetic.hpp"

using namespace stand_in;

struct ncclComm {  // NOLINT(readability-identifier-naming)
  int rank = 0;
  int size = 1;
  int device = current_device();
  std::unique_ptr<Mailboxes> mail;

  std::function<bool()> unsettled;  // the call in progress, which each poll takes further
  int polls = 0;
  ncclResult_t error = ncclSuccess;
  int operations = 0;
  int in_flight = 0;
  bool is_finalized = false;
  bool is_gone = false;
};

namespace {

std::string last_error;

// Everything is a set of messages out, a set in, and what is made of those.
struct Exchange {
  struct Piece {
    int peer = 0;
    const void* data = nullptr;
    std::size_t bytes = 0;
  };

  std::string signature;
  std::vector<Piece> out;
  std::vector<Piece> in;
  std::function<void(const std::vector<std::string>&)> finish;
};

struct Group {
  int depth = 0;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  Exchange exchange;
};

thread_local Group group;

void require_usable(ncclComm_t comm, const std::string& what) {
  require(comm != nullptr && !comm->is_gone, what + " on a communicator that is gone");
  require(!comm->unsettled, what + " came before the last call was polled to its end");
  require(comm->error == ncclSuccess,
          what + " after an error, where only ncclCommAbort may follow");
}

ncclResult_t begin_call(ncclComm_t comm, std::function<bool()> call) {
  comm->unsettled = std::move(call);
  comm->polls = 0;
  return ncclInProgress;
}

void set_error(ncclComm_t comm, ncclResult_t error, const std::string& text) {
  comm->error = error;
  last_error = text;
}

bool is_stuck(ncclComm_t comm, int number) {
  const auto lacks = [](const char* name) {
    return has_fault(std::string("needs-") + name) && std::getenv(name) == nullptr;
  };
  if (has_fault("error-at-" + std::to_string(number)))
    set_error(comm, ncclSystemError, "Error while creating shared memory segment");
  return comm->error != ncclSuccess || has_fault("hang-at-" + std::to_string(number)) ||
         (comm->size > 1 && (lacks("NCCL_P2P_DISABLE") || lacks("NCCL_SHM_DISABLE")));
}

class Kernel {
 public:
  Kernel(ncclComm_t comm, Exchange exchange)
      : comm_(comm), exchange_(std::move(exchange)), number_(++comm->operations) {}

  bool operator()() {
    if (comm_->is_gone) return true;
    if (is_mismatched_ || is_stuck(comm_, number_)) return false;
    for (const Exchange::Piece& piece : std::exchange(exchange_.out, {})) {
      std::string message = exchange_.signature;
      comm_->mail->send(piece.peer,
                        message.append(static_cast<const char*>(piece.data), piece.bytes));
    }
    while (arrived_.size() < exchange_.in.size()) {
      if (!receive(exchange_.in[arrived_.size()])) return false;
    }
    exchange_.finish(arrived_);
    --comm_->in_flight;
    --collectives_in_flight();
    return true;
  }

 private:
  bool receive(const Exchange::Piece& piece) {
    const bool has_left = comm_->mail->has_left(piece.peer);
    const std::optional<std::string> message = comm_->mail->receive(piece.peer);
    if (!message && has_left) set_error(comm_, ncclRemoteError, "Connection closed by remote peer");
    if (!message) return false;
    is_mismatched_ = !message->starts_with(exchange_.signature) ||
                     message->size() != exchange_.signature.size() + piece.bytes;
    if (!is_mismatched_) arrived_.push_back(message->substr(exchange_.signature.size()));
    return !is_mismatched_;
  }

  ncclComm_t comm_;
  Exchange exchange_;
  int number_;
  std::vector<std::string> arrived_;
  bool is_mismatched_ = false;
};

ncclResult_t launch(ncclComm_t comm, cudaStream_t stream, const Exchange& exchange) {
  require_usable(comm, exchange.signature);
  require(!comm->is_finalized, exchange.signature + " after ncclCommFinalize");
  require(stream != nullptr && stream->device == comm->device && current_device() == comm->device,
          exchange.signature + " was called with the wrong current device or stream");
  stream->has_unsettled_call = true;
  return begin_call(comm, [=] {
    stream->has_unsettled_call = false;
    stream->steps.emplace_back(Kernel(comm, exchange));
    ++comm->in_flight;
    ++collectives_in_flight();
    return true;
  });
}

void put(void* to, const std::string& bytes) { bytes.copy(static_cast<char*>(to), bytes.size()); }

// Every rank sends every rank `bytes`, from places that lie `stride` apart.
Exchange among_all(ncclComm_t comm, std::string signature, const void* data, std::size_t bytes,
                   std::size_t stride) {
  require(group.depth == 0, "this stand-in groups only sends and receives");
  require_device_range(data, stride * (comm->size - 1) + bytes, signature);
  Exchange exchange{std::move(signature)};
  for (int peer = 0; peer < comm->size; ++peer) {
    exchange.out.push_back({peer, static_cast<const char*>(data) + peer * stride, bytes});
    exchange.in.push_back({peer, nullptr, bytes});
  }
  return exchange;
}

std::string signature_of(const char* name, int type, int detail) {
  return std::string(name) + " (" + std::to_string(type) + ", " + std::to_string(detail) + ")";
}

// `part` is either apart from `whole`, or exactly this rank's place in it.
void require_apart_or_in_place(const void* part, const void* whole, std::size_t bytes, int place,
                               int parts) {
  const auto offset = static_cast<const char*>(part) - static_cast<const char*>(whole);
  const auto size = static_cast<std::ptrdiff_t>(bytes);
  require(offset == place * size || offset <= -size || offset >= parts * size,
          "NCCL's buffers overlap, but not as an operation in place needs");
}

ncclResult_t reduce_parts(const char* name, const void* from, void* to, std::size_t count,
                          ncclDataType_t type, ncclRedOp_t reduction, ncclComm_t comm,
                          cudaStream_t stream, bool scatters) {
  const std::size_t bytes = count * size_of(type);
  Exchange exchange =
      among_all(comm, signature_of(name, type, reduction), from, bytes, scatters ? bytes : 0);
  require_device_range(to, bytes, name);
  require_apart_or_in_place(to, from, bytes, scatters ? comm->rank : 0, scatters ? comm->size : 1);
  exchange.finish = [=](const std::vector<std::string>& parts) {
    put(to, has_fault("wrong-sums") ? parts.front() : reduce(parts, type, reduction));
  };
  return launch(comm, stream, exchange);
}

ncclResult_t add_transfer(std::vector<Exchange::Piece>& pieces, Exchange::Piece piece,
                          ncclComm_t comm, cudaStream_t stream) {
  require_usable(comm, "a send or a receive");
  require(group.depth > 0, "a send or a receive outside a group may deadlock");
  require(piece.peer >= 0 && piece.peer < comm->size, "a send or a receive names no rank");
  require_device_range(piece.data, piece.bytes, "a send or a receive");
  group.communicator = comm;
  group.stream = stream;
  pieces.push_back(piece);
  return ncclSuccess;
}

bool has_everyone_joined(ncclComm_t comm, const std::string& own_gpu) {
  if (has_fault("init-error")) set_error(comm, ncclSystemError, "no socket interface found");
  for (int rank = 0; rank < comm->size && comm->error == ncclSuccess; ++rank) {
    const std::optional<std::string> gpu = comm->mail->introduction_of(rank);
    if (!gpu || has_fault("init-hang")) return false;
    if (rank != comm->rank && gpu == own_gpu)
      set_error(comm, ncclInvalidUsage, "Duplicate GPU detected");
  }
  return true;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "remote process exited or there was a network error";
  return result == ncclInvalidUsage ? "invalid usage" : "unhandled system error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  (std::filesystem::temp_directory_path() / "nccl-XXXXXX")
      .string()
      .copy(id->internal, sizeof(id->internal) - 1);
  return mkdtemp(id->internal) == nullptr ? ncclSystemError : ncclSuccess;
}

// Communicators are never freed, so that a use of one that is gone can be named.
ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  static auto& communicators = *new std::deque<ncclComm>;
  require(config->size == sizeof(ncclConfig_t), "the config is not from NCCL_CONFIG_INITIALIZER");
  require(config->blocking == 0 && std::getenv("NCCL_COMM_BLOCKING") == nullptr,
          "a blocking communicator can hang with no deadline");
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const char* const host_id = std::getenv("NCCL_HOSTID");
  const std::string gpu = (host_id == nullptr ? host.data() : host_id) + uuid_of(current_device());
  ncclComm_t comm = *result = &communicators.emplace_back(ncclComm{rank, size});
  comm->mail = std::make_unique<Mailboxes>(id.internal, rank, size, gpu);
  return begin_call(comm, [comm, gpu] { return has_everyone_joined(comm, gpu); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  require(comm != nullptr && !comm->is_gone,
          "ncclCommGetAsyncError on a communicator that is gone");
  if (comm->unsettled && ++comm->polls > 1 && comm->unsettled()) comm->unsettled = nullptr;
  *state = comm->unsettled ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  require_usable(comm, "ncclCommFinalize");
  comm->is_finalized = true;
  return begin_call(comm, [comm] { return comm->in_flight == 0; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  require_usable(comm, "ncclCommDestroy");
  require(comm->is_finalized, "ncclCommDestroy without ncclCommFinalize can block");
  comm->mail->leave();
  comm->is_gone = true;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  require(!std::exchange(comm->is_gone, true), "ncclCommAbort on a communicator that is gone");
  std::fputs("stand-in: aborted\n", stderr);
  while (has_fault("abort-hang")) pause();
  comm->mail->leave();
  collectives_in_flight() -= std::exchange(comm->in_flight, 0);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return reduce_parts("ncclAllReduce", from, to, count, type, reduction, comm, stream, false);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return reduce_parts("ncclReduceScatter", from, to, count, type, reduction, comm, stream, true);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = count * size_of(type);
  Exchange exchange = among_all(comm, signature_of("ncclBroadcast", type, root), from, bytes, 0);
  require_device_range(to, bytes, "ncclBroadcast");
  exchange.finish = [=](const std::vector<std::string>& parts) { put(to, parts.at(root)); };
  return launch(comm, stream, exchange);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = count * size_of(type);
  Exchange exchange = among_all(comm, signature_of("ncclAllGather", type, 0), from, bytes, 0);
  require_device_range(to, bytes * comm->size, "ncclAllGather");
  require_apart_or_in_place(from, to, bytes, comm->rank, comm->size);
  exchange.finish = [=](const std::vector<std::string>& parts) {
    for (std::size_t rank = 0; rank < parts.size(); ++rank)
      put(static_cast<char*>(to) + rank * bytes, parts[rank]);
  };
  return launch(comm, stream, exchange);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_transfer(group.exchange.out, {peer, from, count * size_of(type)}, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_transfer(group.exchange.in, {peer, to, count * size_of(type)}, comm, stream);
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(group.depth > 0, "ncclGroupEnd without ncclGroupStart");
  if (--group.depth > 0 || group.communicator == nullptr) return ncclSuccess;
  Group ended = std::exchange(group, {});
  ended.exchange.signature = "ncclGroupEnd";
  ended.exchange.finish = [places = ended.exchange.in](const std::vector<std::string>& parts) {
    for (std::size_t at = 0; at < parts.size(); ++at)
      put(const_cast<void*>(places[at].data), parts[at]);
  };
  return launch(ended.communicator, ended.stream, ended.exchange);
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
