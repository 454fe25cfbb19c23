#include "agent/process/resources.hpp"

#include <sched.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>

#include <fmt/core.h>

#include "rendezvous/base/formatting.hpp"

namespace ddprun {
namespace {

// Docker gives 64 MiB, and the kernel's default for locked memory is at most 8 MiB.
constexpr std::uint64_t little_shm = std::uint64_t{256} << 20;
constexpr std::uint64_t little_locked_memory = std::uint64_t{1} << 30;
// Some containers allow a billion, and programs that close each possible one then take minutes.
constexpr rlim_t plenty_of_files = rlim_t{1} << 20;

template <class Resource>
void raise_limit(Resource resource, rlim_t most) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, most));
  setrlimit(resource, &limit);
}

}  // namespace

std::vector<int> allowed_cpus() {
  cpu_set_t set;
  CPU_ZERO(&set);
  sched_getaffinity(0, sizeof(set), &set);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

SharedMemory shared_memory() {
  struct statvfs shm{};
  if (statvfs("/dev/shm", &shm) != 0) return {};
  return {shm.f_blocks * shm.f_frsize, shm.f_bavail * shm.f_frsize};
}

void raise_soft_limits() {
  raise_limit(RLIMIT_NOFILE, plenty_of_files);
  raise_limit(RLIMIT_MEMLOCK, RLIM_INFINITY);
}

Resources survey_resources() {
  Resources resources{.cpus = static_cast<int>(allowed_cpus().size()),
                      .shm = shared_memory(),
                      .has_rdma = access("/dev/infiniband", F_OK) == 0};
  if (rlimit limit{}; getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    resources.locked_memory_limit = limit.rlim_cur;
  }
  return resources;
}

std::vector<std::string> shortages(const Resources& resources, int workers) {
  std::vector<std::string> found;
  if (resources.cpus > 0 && resources.cpus < workers) {
    found.push_back(
        fmt::format("only {} for {} workers; start fewer or, under Slurm, raise --cpus-per-task",
                    counted(resources.cpus, "CPU"), workers));
  }
  if (resources.shm.size > 0 && resources.shm.free < little_shm) {
    found.push_back(fmt::format(
        "only {} free in /dev/shm, which NCCL and DataLoader workers need; under Docker, raise "
        "--shm-size",
        size_text(resources.shm.free)));
  }
  const std::uint64_t lockable = resources.locked_memory_limit.value_or(little_locked_memory);
  if (resources.has_rdma && lockable < little_locked_memory) {
    found.push_back(fmt::format(
        "a hard limit of {} on locked memory, too little for InfiniBand; raise it (ulimit -Hl)",
        size_text(lockable)));
  }
  return found;
}

}  // namespace ddprun
