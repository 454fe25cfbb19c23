#pragma once

#include <functional>
#include <optional>
#include <string>

#include "worker_runtime/backends/backend.hpp"
#include "worker_runtime/context/agent_link.hpp"
#include "worker_runtime/context/error.hpp"

namespace ddprun::runtime {

// One rank's view of its job.
class Context {
 public:
  explicit Context(Placement placement);

  const Placement& placement() const { return placement_; }
  int rank() const { return placement_.rank; }
  int world_size() const { return placement_.world_size; }

  // Selects this rank's device and connects to the other ranks, all of which must call it.
  // `timeout` bounds each later wait for them.
  Backend& connect(Duration timeout);

  // "NCCL" or "Gloo".
  std::string backend_name() const { return placement_.gpu_index ? "NCCL" : "Gloo"; }

  // Throws unless rank 0 gives the same value. All ranks must call it, once for each `what`.
  void require_same(const std::string& what, const std::string& value, const std::string& advice);

 private:
  friend int run_worker(const std::function<void(Context&)>& body);

  Placement placement_;
  AgentLink agent_;
  std::optional<Backend> backend_;
};

// The body of a worker's main(). An exception from `body` goes to the agent, for the verdict, and
// ends the process.
int run_worker(const std::function<void(Context&)>& body);

}  // namespace ddprun::runtime
