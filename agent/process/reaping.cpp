#include "agent/process/reaping.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <fmt/core.h>

namespace ddprun {

pid_t reap_child(pid_t which, int* status) {
  const pid_t pid = waitpid(which, status, WNOHANG | __WALL);
  if (pid <= 0) return pid;
  // LLVM's and Intel's OpenMP, and MPICH in a world of one.
  unlink(fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", pid, getuid()).c_str());
  unlink(fmt::format("/dev/shm/mpich_shm_{:x}_0", pid).c_str());
  return pid;
}

}  // namespace ddprun
