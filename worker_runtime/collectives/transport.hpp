#pragma once

#include <cstdint>

#include "worker_runtime/collectives/operation.hpp"

namespace ddprun::runtime {

// Counts a rank's operations, from 1.
using Ticket = std::int64_t;

// A back end's collectives. Its operations have been checked, and finish in order. It keeps the
// log's record of what has finished and of the time waited. Once a call has thrown, all do.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void start(const Operation& operation, Ticket ticket) = 0;
  virtual bool is_done(Ticket ticket) = 0;
  virtual void wait(Ticket ticket) = 0;
  virtual void join(Ticket ticket) = 0;

  // Waits for everything that has been started.
  virtual void drain() = 0;

  virtual ncclComm* nccl_communicator() const { return nullptr; }
  virtual CUstream_st* stream() const { return nullptr; }
};

}  // namespace ddprun::runtime
