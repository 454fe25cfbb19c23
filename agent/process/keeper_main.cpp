#include "agent/process/keeper_main.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <map>
#include <tuple>

#include "agent/process/keeper_channel.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/process_handle.hpp"
#include "agent/process/spawn.hpp"
#include "agent/process/sweep.hpp"
#include "rendezvous/protocol/blocked_signals.hpp"

namespace ddprun {
namespace {

using Kind = KeeperPacket::Kind;

constexpr int channel = 3;

// Leaves stderr and the channel. Workers thus inherit nothing that ddprun happened to be given.
void keep_only(int given_channel) {
  dup2(given_channel, channel);
  fcntl(channel, F_SETFD, FD_CLOEXEC);
  if (const int nowhere = open("/dev/null", O_RDWR); nowhere >= 0) {
    for (const int fd : {STDIN_FILENO, STDOUT_FILENO}) dup2(nowhere, fd);
  }

  if (close_descriptors_from(channel + 1)) return;
  constexpr int most_inherited = 4096;
  for (int fd = channel + 1; fd < most_inherited; ++fd) close(fd);
}

// `pkill -f` goes by the command line, which is in our memory and begins with this name.
void rename_self(const char* name) {
  prctl(PR_SET_NAME, name);
  const std::size_t room = proc::read_file("/proc/self/cmdline").size();
  if (room > 0) std::strncpy(program_invocation_name, name, room - 1);
}

// The keeper takes no signal but SIGKILL. It has a session and a name of its own, so that killing
// ddprun's process group, or everything called ddprun, leaves it to clean up.
UniqueFd detach() {
  setsid();
  rename_self("ddp-keeper");
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  block_all_signals();
  // For workers to inherit. A shell ignores the first two in background jobs to shield them from
  // its terminal, which workers do not have.
  for (const int signal : {SIGINT, SIGQUIT, SIGCHLD}) std::ignore = std::signal(signal, SIG_DFL);
  sigset_t signals;
  sigfillset(&signals);
  return UniqueFd(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
}

void say_if_possible(std::string_view text) {
  pollfd writable{.fd = STDERR_FILENO, .events = POLLOUT};
  if (poll(&writable, 1, 0) > 0) std::ignore = write(STDERR_FILENO, text.data(), text.size());
}

class KeeperProcess {
 public:
  KeeperProcess(const CgroupPath& cgroup, std::string scratch_directory)
      : cgroup_(cgroup), scratch_directory_(std::move(scratch_directory)) {}

  void serve() {
    while (true) {
      std::array<pollfd, 2> sources{{{channel, POLLIN, 0}, {signals_.get(), POLLIN, 0}}};
      poll(sources.data(), sources.size(), -1);
      if (sources[1].revents != 0) report_signals_and_exits();

      ReceivedPacket received;
      const ChannelState state = receive_packet(channel, received);
      if (state == ChannelState::closed) break;
      if (state == ChannelState::empty) continue;
      if (received.packet.kind == Kind::sweep) {
        finish(received.packet.linger);
        return;
      }
      start_worker(received.packet.worker, received.fds);
    }
    outlive_agent();
  }

 private:
  void start_worker(int worker, const std::vector<UniqueFd>& fds) {
    const Spawned spawned =
        fds.size() != 4 ? Spawned{.error = EMFILE}
                        : spawn(load_command(fds[0].get()),
                                {fds[1].get(), fds[2].get(), fds[3].get()}, {cgroup_.entrance()});
    if (spawned.error != 0) {
      send_packet(channel, {.kind = Kind::not_spawned, .worker = worker, .status = spawned.error});
      return;
    }
    workers_[spawned.pid] = worker;
    const ProcessHandle handle = ProcessHandle::open(spawned.pid);
    send_packet(channel, {.kind = Kind::spawned, .worker = worker, .pid = spawned.pid},
                handle.fd() < 0 ? std::vector<int>() : std::vector{handle.fd()});
  }

  void report_signals_and_exits() {
    signalfd_siginfo taken{};
    while (read(signals_.get(), &taken, sizeof(taken)) > 0) {
      const int signal = static_cast<int>(taken.ssi_signo);
      if (signal == SIGCHLD || signal == SIGCONT) continue;
      send_packet(channel, {.kind = Kind::signalled, .status = signal});
    }
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
      const auto worker = workers_.extract(pid);
      if (worker.empty()) continue;
      send_packet(
          channel,
          {.kind = Kind::exited, .worker = worker.mapped(), .status = status, .at = Clock::now()});
    }
  }

  std::vector<std::string> clean_up(Duration linger) {
    auto survivors =
        sweep_descendants({.linger = linger, .kill_all = [this] { cgroup_.kill_all(); }});
    cgroup_.remove();
    std::error_code ignored;
    if (!scratch_directory_.empty()) std::filesystem::remove_all(scratch_directory_, ignored);
    return survivors;
  }

  void finish(Duration linger) {
    for (const std::string& survivor : clean_up(linger)) {
      KeeperPacket packet{.kind = Kind::survivor};
      survivor.copy(packet.text.data(), packet.text.size() - 1);
      send_packet(channel, packet);
    }
    send_packet(channel, {.kind = Kind::swept});
  }

  void outlive_agent() {
    const bool had_workers = !workers_.empty();
    const std::vector<std::string> survivors = clean_up(0s);
    if (had_workers)
      say_if_possible("ddprun: ddprun was killed, so its keeper killed this node's workers\n");
    for (const std::string& survivor : survivors) {
      say_if_possible("ddprun: " + survivor + " could not be killed\n");
    }
  }

  UniqueFd signals_ = detach();
  JobCgroup cgroup_;
  std::string scratch_directory_;
  std::map<pid_t, int> workers_;
};

}  // namespace

void run_keeper(int given_channel, const CgroupPath& cgroup, const std::string& scratch_directory) {
  keep_only(given_channel);
  KeeperProcess(cgroup, scratch_directory).serve();
  _exit(0);
}

}  // namespace ddprun
