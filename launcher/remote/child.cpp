#include "launcher/remote/child.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include <system_error>

#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

namespace {

// The kernel signals a pipe's owner once, when the first of its two ends closes. PR_SET_PDEATHSIG
// would send the signal again for each of our threads, and srun takes a second SIGINT for a kill.
std::array<UniqueFd, 2> signal_when_closed(int pid, int signal) {
  auto [reader, writer] = open_pipe();
  for (const int end : {reader.get(), writer.get()}) {
    fcntl(end, F_SETOWN, pid);
    fcntl(end, F_SETSIG, signal);
    fcntl(end, F_SETFL, O_ASYNC);
  }
  return {std::move(reader), std::move(writer)};
}

}  // namespace

Child::Child(net::EventLoop& loop, const Command& command,
             const std::array<int, 3>& standard_streams, int parent_death_signal,
             std::function<void(int)> on_exit)
    : on_exit_(std::move(on_exit)), poll_(loop) {
  const Spawned spawned = spawn(command, standard_streams, {.parent_death_signal = 0});
  if (spawned.error != 0) {
    throw std::system_error(spawned.error, std::generic_category(), "cannot run " + command.path);
  }
  process_ = ProcessHandle::open(spawned.pid);
  if (parent_death_signal != 0) lifeline_ = signal_when_closed(spawned.pid, parent_death_signal);
  if (process_.fd() >= 0) {
    watch_.emplace(loop, process_.fd(), [this] { check(); });
  } else {
    poll_.after(0s, [this] { check(); });
  }
}

void Child::send(int signal) const {
  if (!has_exited_) process_.send(signal);
}

void Child::check() {
  int status = 0;
  if (waitpid(pid(), &status, WNOHANG) == 0) {
    if (!watch_) poll_.after(50ms, [this] { check(); });
    return;
  }
  has_exited_ = true;
  watch_.reset();
  const std::function<void(int)> on_exit = on_exit_;
  on_exit(WIFSIGNALED(status) ? exit_code::signal_base + WTERMSIG(status) : WEXITSTATUS(status));
}

}  // namespace ddprun
