#pragma once

// MPI and JAX keep no count of their collectives that could be read, so the main thread's native
// stack has to show that a rank is in one.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "agent/observe/native_stacks.hpp"
#include "rendezvous/net/event_loop.hpp"
#include "rendezvous/protocol/rank_snapshot.hpp"

namespace ddprun {

struct SeenCall {
  NativeCall kind = NativeCall::none;
  std::string name;
  std::uint64_t site = 0;    // of an MPI call: the same for as long as its callers are
  std::uint64_t caller = 0;  // the address of their innermost frame
};

SeenCall call_in(const std::vector<NativeFrame>& frames,
                 const std::function<std::string(std::uint64_t)>& function_at);

// Blocks. A process that has neither library is not touched.
SeenCall find_native_call(int pid, bool uses_mpi);

// Looks in the background at where MPI ranks are. MPI spins while it waits, so CPU time alone does
// not show that a rank works.
class MpiCallSampler {
 public:
  explicit MpiCallSampler(net::EventLoop& loop) : loop_(loop) {}

  // Does nothing while the previous look is under way.
  void look_at(std::vector<int> pids);
  // Zero unless the last look found it in a call.
  std::uint64_t site_of(int pid) const;

 private:
  struct Watched {
    explicit Watched(int pid) : stacks(pid) {}

    NativeStacks stacks;
    std::uint64_t turns = 0;
    std::uint64_t site = 0;
  };
  using Unwinders = std::map<int, Watched>;

  net::EventLoop& loop_;
  std::shared_ptr<Unwinders> unwinders_;
  std::map<int, std::uint64_t> sites_;
  bool is_looking_ = false;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
