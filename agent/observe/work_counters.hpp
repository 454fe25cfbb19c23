#pragma once

// CPU and I/O totals of a worker and its descendants.

#include <cstdint>
#include <vector>

#include "rendezvous/net/socket_table.hpp"

namespace ddprun {

struct Work {
  std::uint64_t cpu_ticks = 0;
  std::uint64_t io_bytes = 0;  // read and written; the kernel leaves out send and recv
};

// Sums over `family`, except `thread` of `process`, which only answers ddprun's polls.
Work work_of(const std::vector<int>& family, int process, int thread);

struct ThreadWork {
  std::uint64_t cpu_ticks = 0;
  std::uint64_t turns = 0;  // on a CPU, so it grows whenever the thread wakes
};

ThreadWork work_of_thread(int process, int thread);

// Those among `all` that these processes hold.
std::vector<net::TcpSocket> sockets_of(const std::vector<int>& family, const net::TcpSockets& all);

}  // namespace ddprun
