#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "ddprun/communicator.hpp"
#include "ddprun/device.hpp"

namespace ddprun {

namespace runtime {
class Membership;
}

// One rank's view of its job. Started without ddprun, a program is the only rank.
class Context {
 public:
  explicit Context(runtime::Membership& membership) : membership_(membership) {}

  int rank() const;
  int world_size() const;
  int local_rank() const;

  // With a GPU, collectives go through NCCL, and otherwise through Gloo.
  bool has_gpu() const;

  // Selects this rank's device and connects to the other ranks, all of which must call it.
  // `timeout` bounds each later wait for them.
  void connect(std::chrono::nanoseconds timeout = std::chrono::minutes(10));

  // These throw before `connect`.
  Device& device() const;
  Communicator& communicator() const;

  // Throws unless every rank gives the same value. All ranks must call it, in the same order.
  void require_same(const std::string& what, const std::string& value, const std::string& advice);

 private:
  runtime::Membership& membership_;
};

// The body of a worker's main(). An exception from `body` goes to the agent, for the verdict, and
// ends the process.
int run_worker(const std::function<void(Context&)>& body);

}  // namespace ddprun
