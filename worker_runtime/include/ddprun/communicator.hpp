#pragma once

#include <chrono>
#include <cstdint>

#include "ddprun/buffer.hpp"

struct ncclComm;  // NOLINT(readability-identifier-naming): an ncclComm_t points to this

namespace ddprun {

namespace runtime {
class CollectiveLog;
class Transport;
struct Operation;
}  // namespace runtime

enum class Reduction { sum, average, min, max };

// An operation that has been started. Its buffers must be left alone until it is joined, waited for
// or done. Operations finish in the order in which they were started.
class Work {
 public:
  Work() = default;  // done already

  bool is_done() const;

  // The host waits.
  void wait() const;

  // Whatever is put on the device's stream from here on waits. With a GPU, the host does not.
  void join() const;

 private:
  friend class Communicator;
  Work(runtime::Transport& transport, std::int64_t ticket)
      : transport_(&transport), ticket_(ticket) {}

  runtime::Transport* transport_ = nullptr;
  std::int64_t ticket_ = 0;
};

// Starts operations on the device's memory, after the work that is on the device's stream. All
// ranks must start the same collectives in the same order, and from one thread at a time.
class Communicator {
 public:
  Communicator(runtime::Transport& transport, runtime::CollectiveLog& log, int rank, int world_size)
      : transport_(transport), log_(log), rank_(rank), world_size_(world_size) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() = default;

  // In place.
  [[nodiscard]] Work all_reduce(Buffer values, Reduction reduction = Reduction::sum);
  [[nodiscard]] Work broadcast(Buffer values, int root);

  // `all` has one part for each rank, in order. `own` lies apart from it, or is this rank's part.
  [[nodiscard]] Work all_gather(Buffer own, Buffer all);
  [[nodiscard]] Work reduce_scatter(Buffer all, Buffer own, Reduction reduction = Reduction::sum);

  // Part N of `sent` goes to rank N, and part N of `received` comes from it.
  [[nodiscard]] Work all_to_all(Buffer sent, Buffer received);

  // A send finishes only once it is received, so ranks that all send first need `send_receive`.
  [[nodiscard]] Work send(Buffer values, int to);
  [[nodiscard]] Work receive(Buffer values, int from);
  [[nodiscard]] Work send_receive(Buffer sent, int to, Buffer received, int from);

  [[nodiscard]] Work barrier();

  // How long the device has stood idle in `join` and `wait`.
  std::chrono::nanoseconds time_waited() const;

  // Both are null on the host. The communicator is non-blocking: after a call of your own, poll
  // ncclCommGetAsyncError until it is no longer ncclInProgress.
  ncclComm* nccl_communicator() const;
  CUstream_st* stream() const;

 private:
  friend class Gradients;  // which counts the program's steps
  friend class State;      // which compares the ranks' collectives

  Work start(const runtime::Operation& operation);

  runtime::Transport& transport_;
  runtime::CollectiveLog& log_;
  int rank_;
  int world_size_;
};

}  // namespace ddprun
