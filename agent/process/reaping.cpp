#include "agent/process/reaping.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <fmt/core.h>

namespace ddprun {

// LLVM's and Intel's OpenMP, and MPICH in a world of one.
std::array<std::string, 2> shared_memory_of(pid_t pid) {
  return {fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", pid, getuid()),
          fmt::format("/dev/shm/mpich_shm_{:x}_0", pid)};
}

pid_t reap_child(pid_t which, int* status) {
  const pid_t pid = waitpid(which, status, WNOHANG | __WALL);
  if (pid <= 0) return pid;
  for (const std::string& path : shared_memory_of(pid)) unlink(path.c_str());
  return pid;
}

}  // namespace ddprun
