#include "agent/observe/native_calls.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "agent/observe/work_counters.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {
namespace {

constexpr std::array<std::string_view, 2> jax_libraries{"libjax_common.so", "xla_extension.so"};

bool is_in_mpi(const NativeFrame& frame) { return frame.file.starts_with("libmpi"); }

bool is_in_jax(const NativeFrame& frame) {
  return std::ranges::count(jax_libraries, frame.file) > 0;
}

bool is_in_python(const NativeFrame& frame) {
  return frame.file.starts_with("python") || frame.file.starts_with("libpython");
}

NativeCall kind_of_mpi_call(const std::string& name) {
  const auto has = [lower = lowercase(name)](std::initializer_list<std::string_view> parts) {
    return std::ranges::any_of(parts, [&](auto part) { return contains(lower, part); });
  };
  if (has({"send", "mpi_file", "neighbor"})) return NativeCall::other;
  if (has({"recv", "probe"})) return NativeCall::receive;
  return has({"barrier", "bcast", "reduce", "gather", "scatter", "alltoall", "scan", "_init",
              "_finalize", "comm_split", "comm_dup", "comm_create"})
             ? NativeCall::collective
             : NativeCall::other;
}

SeenCall sample_call(NativeStacks& stacks) {
  return call_in(stacks.frames_of_main_thread(),
                 [&](std::uint64_t address) { return stacks.function_at(address); });
}

// Stopping a thread makes some system calls fail with EINTR, and one that is blocked does not spin.
// Open MPI naps as it waits at its start and its end.
bool spins_or_naps(int pid, std::uint64_t wakes) {
  return proc::state_of(pid, pid) == 'R' ||
         (wakes > 8U && contains(proc::read_file(fmt::format("/proc/{}/wchan", pid)), "nanosleep"));
}

}  // namespace

SeenCall call_in(const std::vector<NativeFrame>& frames,
                 const std::function<std::string(std::uint64_t)>& function_at) {
  // A library may call back into the program, and only the innermost call can be waiting.
  const auto in_python = std::ranges::find_if(frames.rbegin(), frames.rend(), is_in_python);
  const auto entry = std::find_if(in_python.base(), frames.end(), is_in_mpi);
  if (entry == frames.end()) {
    if (std::none_of(in_python.base(), frames.end(), is_in_jax)) return {};
    return {NativeCall::other, "a JAX call"};
  }
  SeenCall call{NativeCall::other, "an MPI call", 1};
  for (auto frame = frames.begin(); frame != entry; ++frame) {
    call.site = call.site * 1'000'003 + frame->address;
    call.caller = frame->address;
  }
  // Fortran's bindings come first, and a tail call leaves only an inner name.
  for (auto frame = entry; frame != frames.end() && is_in_mpi(*frame); ++frame) {
    const std::string function = function_at(frame->address);
    for (const std::string_view prefix : {"PMPI_", "MPI_", "internal_", "ompi_mpi_"}) {
      if (!function.starts_with(prefix)) continue;
      call.name = "MPI_" + function.substr(prefix.size(), function.find('.') - prefix.size());
      call.name[4] = static_cast<char>(std::toupper(call.name[4]));
      call.kind = kind_of_mpi_call(call.name);
      call.site ^= std::hash<std::string>()(call.name);
      return call;
    }
  }
  return call;
}

SeenCall find_native_call(int pid, bool uses_mpi) {
  const auto is_mapped = [maps =
                              uses_mpi ? "" : proc::read_file(fmt::format("/proc/{}/maps", pid))](
                             std::string_view name) { return contains(maps, name); };
  if (!uses_mpi && std::ranges::none_of(jax_libraries, is_mapped)) return {};
  NativeStacks stacks(pid);
  return sample_call(stacks);
}

void MpiCallSampler::look_at(std::vector<int> pids) {
  if (pids.empty()) sites_.clear();
  if (pids.empty() || std::exchange(is_looking_, true)) return;
  if (!unwinders_) unwinders_ = std::make_shared<Unwinders>();
  const auto look = [unwinders = unwinders_, pids = std::move(pids)] {
    std::erase_if(*unwinders, [](auto& each) { return !proc::stat_of(each.first); });
    std::map<int, std::uint64_t> sites;
    for (const int pid : pids) {
      Watched& rank = unwinders->try_emplace(pid, pid).first->second;
      const std::uint64_t turns = work_of_thread(pid, pid).turns;
      // A library that spins may block now and then, and must not seem to have left its call.
      if (spins_or_naps(pid, turns - std::exchange(rank.turns, turns))) {
        const SeenCall call = sample_call(rank.stacks);
        rank.site = call.site == 0 ? 0 : call.site ^ rank.stacks.state_at(call.caller);
      }
      sites[pid] = rank.site;
    }
    return sites;
  };
  net::run_in_background(loop_, lifetime_, look, [this](std::map<int, std::uint64_t> sites) {
    sites_ = std::move(sites);
    is_looking_ = false;
  });
}

std::uint64_t MpiCallSampler::site_of(int pid) const {
  const auto found = sites_.find(pid);
  return found == sites_.end() ? 0 : found->second;
}

}  // namespace ddprun
