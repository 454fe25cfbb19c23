#include "worker_runtime/context/membership.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "worker_runtime/context/backend_loader.hpp"

namespace ddprun::runtime {
namespace {

// Ranks may reach their first exchange far apart, after loading data from a slow disk.
constexpr Duration start_up_timeout = 600s;

}  // namespace

Membership::Membership(Placement placement)
    : placement_(std::move(placement)), agent_(placement_, log_, start_up_timeout) {}

void Membership::connect(Duration timeout) {
  if (communicator_) return;
  if (timeout <= 0s) throw Error("connect: the timeout must be above zero");
  const bool has_gpu = placement_.gpu_index.has_value();
  const CollectiveLog::Waiting waiting(log_, CollectiveLog::initialisation);
  require_same("back end", has_gpu ? "NCCL" : "Gloo",
               "either every node needs enough GPUs, or all must run with --device cpu");
  // Anything longer would overflow a clock.
  backend_ = open_backend(
      {&placement_, &agent_, &log_, std::min<Duration>(timeout, std::chrono::years(1))});
  log_.open_group(placement_.world_size, has_gpu);
  communicator_.emplace(*backend_.transport, log_, placement_.rank, placement_.world_size);
}

Device& Membership::device() {
  communicator();
  return *backend_.device;
}

Communicator& Membership::communicator() {
  if (!communicator_) throw Error("call connect() before using the device or the communicator");
  return *communicator_;
}

// Both sides look, so that a rank 0 that finds nothing wrong does not run ahead into another error.
void Membership::require_same(const std::string& what, const std::string& value,
                              const std::string& advice) {
  const int rank = placement_.rank;
  if (placement_.world_size == 1) return;
  const CollectiveLog::Waiting waiting(log_, "the comparison of the " + what);
  const std::string key = fmt::format("comparison {}", ++comparisons_);
  agent_.post(key, value);
  const int first = rank == 0 ? 1 : 0;
  const int last = rank == 0 ? placement_.world_size - 1 : 0;
  for (int other = first; other <= last; ++other) {
    const std::string theirs = agent_.fetch(other, key);
    if (theirs == value) continue;
    throw Error(fmt::format("ranks disagree on the {}: rank 0 has {}, but rank {} has {}; {}", what,
                            rank == 0 ? value : theirs, std::max(rank, other),
                            rank == 0 ? theirs : value, advice),
                Blame::mismatch);
  }
}

void Membership::leave() {
  if (backend_.transport) backend_.transport->drain();
  agent_.tell(protocol::Leaving{});
}

// Where a rank gave up shows what it was waiting for, and whether the others were.
bool Membership::report(const protocol::WorkerError& error) {
  if (error.blame == protocol::Blame::timed_out) agent_.tell(log_.position());
  return agent_.tell(protocol::Failing{error});
}

}  // namespace ddprun::runtime
