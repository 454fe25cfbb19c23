#include "agent/core/site_check.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include <fmt/core.h>

#include "agent/process/spawn.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

std::string last_line_of(const UniqueFd& file) {
  std::string tail(4096, '\0');
  const off_t from = std::max<off_t>(lseek(file.get(), 0, SEEK_END) - std::ssize(tail), 0);
  tail.resize(std::max<ssize_t>(pread(file.get(), tail.data(), tail.size(), from), 0));
  const std::string_view text = trim(tail);
  return printable(text.substr(text.rfind('\n') + 1));
}

}  // namespace

std::optional<GpuFault> run_site_check(const std::string& command, Duration patience,
                                       const std::weak_ptr<const int>& is_wanted) {
  const UniqueFd nowhere = open_nowhere();
  const UniqueFd output = open_in_memory("ddprun-health");
  // If the agent ends first, the outer shell ends all that the command has started.
  constexpr const char* outer = R"(trap 'kill -9 0' TERM; sh -c "$0" & wait $!)";
  const Spawned shell =
      spawn({"/bin/sh", {"sh", "-c", outer, command}, environment_entries()},
            {nowhere.get(), output.get(), output.get()}, {.parent_death_signal = SIGTERM});
  std::string what = "cannot be run: " + error_text(shell.error);
  if (shell.error == 0) {
    const auto has_ended = [&] {
      siginfo_t info{};
      return waitid(P_PID, shell.pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
    };
    const TimePoint deadline = Clock::now() + patience;
    while (!has_ended() && !is_wanted.expired() && Clock::now() < deadline)
      std::this_thread::sleep_for(5ms);
    const bool is_late = !has_ended();
    // Its group, while the shell is not yet reaped and so still owns that number.
    kill(-shell.pid, SIGKILL);
    int status = 0;
    waitpid(shell.pid, &status, 0);
    if (!is_late && WIFEXITED(status) && WEXITSTATUS(status) == 0) return std::nullopt;
    what = WIFEXITED(status) ? fmt::format("exited with code {}", WEXITSTATUS(status))
                             : "was killed by " + signal_name(WTERMSIG(status));
    if (is_late) what = "did not end within " + duration_text(patience);
  }
  const std::string said = last_line_of(output);
  return fatal_fault(fmt::format("--health-command {}{}", what, said.empty() ? "" : ": " + said),
                     "run that command there to see why, or give the job a spare node");
}

}  // namespace ddprun
