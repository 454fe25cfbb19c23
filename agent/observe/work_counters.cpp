#include "agent/observe/work_counters.hpp"

#include <algorithm>
#include <string>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

Work work_in(const std::string& folder) {
  const std::string io = proc::read_file(folder + "/io");
  return {
      proc::parse_stat(proc::read_file(folder + "/stat")).value_or(proc::Stat{}).cpu_ticks,
      proc::find_number(io, "rchar: ").value_or(0) + proc::find_number(io, "wchar: ").value_or(0)};
}

}  // namespace

Work work_of(const std::vector<int>& family, int process, int thread) {
  Work all;
  for (const int pid : family) {
    const Work its = work_in(fmt::format("/proc/{}", pid));
    all = {all.cpu_ticks + its.cpu_ticks, all.io_bytes + its.io_bytes};
  }
  if (thread == 0) return all;
  const std::string folder = fmt::format("/proc/{}/task/{}", process, thread);
  const std::uint64_t ticks = work_of_thread(process, thread).cpu_ticks;
  return {all.cpu_ticks - std::min(all.cpu_ticks, ticks),
          all.io_bytes - std::min(all.io_bytes, work_in(folder).io_bytes)};
}

// A thread's stat also holds the time of the whole process's children.
ThreadWork work_of_thread(int process, int thread) {
  constexpr std::uint64_t nanoseconds_in_a_tick = 10'000'000;
  const std::vector<std::string> fields =
      split(trim(proc::read_file(fmt::format("/proc/{}/task/{}/schedstat", process, thread))), ' ');
  if (fields.size() < 3) return {};
  return {parse_number<std::uint64_t>(fields[0]).value_or(0) / nanoseconds_in_a_tick,
          parse_number<std::uint64_t>(fields[2]).value_or(0)};
}

std::vector<net::TcpSocket> sockets_of(const std::vector<int>& family, const net::TcpSockets& all) {
  std::vector<net::TcpSocket> held;
  for (const int pid : family) {
    for (const int fd : proc::descriptors_of(pid)) {
      const auto inode = proc::find_number(proc::descriptor_target(pid, fd), "socket:[");
      if (const auto found = all.find(inode.value_or(0)); found != all.end())
        held.push_back(found->second);
    }
  }
  return held;
}

}  // namespace ddprun
