#include "agent/inspect/samplers.hpp"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include <fmt/core.h>

#include "agent/observe/debuggers.hpp"
#include "agent/observe/native_stacks.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/spawn.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// The program's own environment need not be on PATH.
std::optional<std::string> find_py_spy(int pid) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const std::string words = proc::read_file(fmt::format("/proc/{}/cmdline", pid));
  for (const fs::path& neighbour :
       {fs::path(words.substr(0, words.find('\0'))), fs::read_symlink("/proc/self/exe", ignored)}) {
    if (fs::path path = neighbour.parent_path() / "py-spy"; path.is_absolute() && is_runnable(path))
      return path;
  }
  return find_on_path("py-spy", environment_variable("PATH"));
}

// py-spy's own --duration counts samples, and so runs long on a busy machine.
Sampling sample_python(const SamplingOrder& order) {
  constexpr Duration patience = 20s;
  constexpr std::size_t most_bytes = std::size_t{64} << 20;
  const std::optional<std::string> program = find_py_spy(order.pid);
  if (!program)
    return {.problem = "py-spy is not installed; pip install py-spy, in the program's environment"};
  auto [reader, writer] = open_pipe();
  const UniqueFd nowhere = open_nowhere();
  const Command command{
      *program,
      {"py-spy", "record", "--format=chrometrace", "--rate=50", "--threads", "--subprocesses",
       "--idle", "--nonblocking", "--function", "--full-filenames",
       fmt::format("--pid={}", order.pid), "--output=" + order.scratch_file},
      environment_entries()};
  const Spawned tool = spawn(command, {nowhere.get(), writer.get(), writer.get()}, {});
  if (tool.error != 0) return {.problem = "cannot run py-spy: " + error_text(tool.error)};
  writer.reset();

  // Its first line says that it has begun.
  pollfd readable{.fd = reader.get(), .events = POLLIN};
  poll(&readable, 1, static_cast<int>(patience / 1ms));
  std::optional<std::string> words = read_until_closed(
      reader.get(), std::max(order.origin + order.length, Clock::now() + order.length / 2));
  const Duration end = Clock::now() - order.origin;
  if (!words) {
    kill(tool.pid, SIGINT);
    words = read_until_closed(reader.get(), Clock::now() + patience);
  }
  kill(tool.pid, SIGKILL);
  waitpid(tool.pid, nullptr, 0);

  const std::string trace = proc::read_file(order.scratch_file, most_bytes);
  unlink(order.scratch_file.c_str());
  Sampling sampling{read_py_spy_trace(trace, order.pid, end)};
  if (trace.size() >= most_bytes) {
    sampling.problem = "py-spy's samples are too many; give fewer --seconds";
  } else if (sampling.threads.empty()) {
    sampling.problem =
        "py-spy took no samples: " + printable(trim(words.value_or("it did not finish")));
  }
  return sampling;
}

Sampling sample_native(const SamplingOrder& order) {
  NativeStacks stacks(order.pid);
  Sampling sampling;
  while (Clock::now() < order.origin + order.length) {
    const Duration at = Clock::now() - order.origin;
    for (auto& [id, functions] : stacks.of_all_threads()) {
      SampledThread& thread = sampling.threads[fmt::format("thread ({})", id)];
      thread.is_main = id == order.pid;
      StackSample& sample = thread.samples.emplace_back(StackSample{at});
      for (const std::string& frame : native_frames(functions))
        sample.stack.push_back({frame.substr(frame.find(' ') + 1)});
    }
    std::this_thread::sleep_for(47ms);
  }
  for (auto& [name, thread] : sampling.threads)
    thread.samples.push_back({Clock::now() - order.origin});
  if (sampling.threads.empty())
    sampling.problem = "native stacks need elfutils' libdw, and the right to trace the program";
  return sampling;
}

}  // namespace

Sampling sample_process(const SamplingOrder& order) {
  return proc::executable_name(order.pid).starts_with("python") ? sample_python(order)
                                                                : sample_native(order);
}

}  // namespace ddprun
