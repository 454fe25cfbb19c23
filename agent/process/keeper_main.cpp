#include "agent/process/keeper_main.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <map>
#include <tuple>
#include <utility>

#include "agent/process/keeper_channel.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/process_handle.hpp"
#include "agent/process/reaping.hpp"
#include "agent/process/spawn.hpp"
#include "agent/process/standbys.hpp"
#include "agent/process/sweep.hpp"
#include "rendezvous/base/blocked_signals.hpp"
#include "rendezvous/base/descriptors.hpp"

namespace ddprun {
namespace {

using Kind = KeeperPacket::Kind;

constexpr int to_agent = 3;

// Leaves stderr and the channel. Workers thus inherit nothing that ddprun happened to be given.
void keep_only(int given_channel) {
  dup2(given_channel, to_agent);
  fcntl(to_agent, F_SETFD, FD_CLOEXEC);
  if (const UniqueFd nowhere = open_nowhere()) {
    for (const int fd : {STDIN_FILENO, STDOUT_FILENO}) dup2(nowhere.get(), fd);
  }

  if (close_descriptors_from(to_agent + 1)) return;
  constexpr int most_inherited = 4096;
  for (int fd = to_agent + 1; fd < most_inherited; ++fd) close(fd);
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
      std::array<pollfd, 2> sources{{{to_agent, POLLIN, 0}, {signals_.get(), POLLIN, 0}}};
      poll(sources.data(), sources.size(), -1);
      if (sources[1].revents != 0) report_signals_and_exits();

      ReceivedPacket received;
      const ChannelState state = receive_packet(to_agent, received);
      if (state == ChannelState::closed) break;
      if (state == ChannelState::empty) continue;
      const KeeperPacket& packet = received.packet;
      attempt_ = packet.attempt;
      if (packet.kind == Kind::sweep) {
        report_sweep(clean_up(packet.linger));
        return;
      }
      if (packet.kind == Kind::clear) report_sweep(clear(packet.linger));
      if (packet.kind == Kind::spawn) start_worker(packet.worker, received.fds);
      if (packet.kind == Kind::stand_by) start_standby(packet.worker, received.fds);
      if (packet.kind == Kind::dismiss) end_standbys();
      if (packet.kind == Kind::leftover) leftovers_.emplace_back(packet.text.data());
    }
    outlive_agent();
  }

  // Last of all, since it may be on a file system that does not answer.
  void remove_scratch_directory() const {
    std::error_code ignored;
    if (!scratch_directory_.empty()) std::filesystem::remove_all(scratch_directory_, ignored);
  }

 private:
  void tell(KeeperPacket packet, const std::vector<int>& fds = {}) const {
    packet.attempt = attempt_;
    send_packet(to_agent, packet, fds);
  }

  Spawned release_or_spawn(int worker, const std::vector<UniqueFd>& fds) {
    if (fds.size() != 4) return {.error = EMFILE};
    const Command command = load_command(fds[0].get());
    const Standbys::Release warm = standbys_.release(worker, command, fds);
    if (warm.pid != 0) {
      cgroup_.take_in(warm.pid);
      return {.pid = warm.pid};
    }
    if (!warm.why_cold.empty())
      tell(KeeperPacket{.kind = Kind::standby_unfit, .worker = worker}.saying(warm.why_cold));
    return spawn(command, {fds[1].get(), fds[2].get(), fds[3].get()},
                 {.cgroup_entrance = cgroup_.entrance(), .tracer = getppid()});
  }

  void end_standbys() {
    for (const int standby : standbys_.living()) kill(standby, SIGKILL);
  }

  void start_standby(int worker, const std::vector<UniqueFd>& fds) {
    if (fds.empty() || !standbys_.prepare(worker, load_command(fds[0].get())))
      tell({.kind = Kind::standby_lost, .worker = worker});
  }

  void start_worker(int worker, const std::vector<UniqueFd>& fds) {
    const Spawned spawned = release_or_spawn(worker, fds);
    if (spawned.error != 0) {
      tell({.kind = Kind::not_spawned, .worker = worker, .status = spawned.error});
      return;
    }
    workers_[spawned.pid] = worker;
    const ProcessHandle handle = ProcessHandle::open(spawned.pid);
    tell({.kind = Kind::spawned, .worker = worker, .pid = spawned.pid},
         handle.fd() < 0 ? std::vector<int>() : std::vector{handle.fd()});
  }

  void report_signals_and_exits() {
    signalfd_siginfo taken{};
    while (read(signals_.get(), &taken, sizeof(taken)) > 0) {
      const int signal = static_cast<int>(taken.ssi_signo);
      if (signal == SIGCHLD || signal == SIGCONT) continue;
      tell({.kind = Kind::signalled, .status = signal});
    }
    int status = 0;
    for (pid_t pid = 0; (pid = reap_child(-1, &status)) > 0;) {
      if (const std::optional<Standbys::Loss> loss = standbys_.on_exit(pid)) {
        tell(KeeperPacket{.kind = Kind::standby_lost, .worker = loss->worker}.saying(
            loss->last_words));
      }
      const auto worker = workers_.extract(pid);
      if (worker.empty()) continue;
      tell({.kind = Kind::exited, .worker = worker.mapped(), .status = status, .at = Clock::now()});
    }
  }

  std::vector<std::string> sweep(Duration linger, std::vector<int> spared) {
    workers_.clear();
    auto survivors = sweep_descendants({linger, std::move(spared), [this] { cgroup_.kill_all(); }});
    for (const std::string& path : std::exchange(leftovers_, {})) unlink(path.c_str());
    return survivors;
  }

  std::vector<std::string> clear(Duration linger) {
    auto survivors = sweep(linger, standbys_.living());
    standbys_.living();
    return survivors;
  }

  std::vector<std::string> clean_up(Duration linger) {
    end_standbys();
    auto survivors = sweep(linger, {});
    cgroup_.remove();
    return survivors;
  }

  void report_sweep(const std::vector<std::string>& survivors) const {
    for (const std::string& survivor : survivors)
      tell(KeeperPacket{.kind = Kind::survivor}.saying(survivor));
    tell({.kind = Kind::swept});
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
  int attempt_ = 0;
  std::map<pid_t, int> workers_;
  Standbys standbys_;
  std::vector<std::string> leftovers_;
};

}  // namespace

void run_keeper(int given_channel, const CgroupPath& cgroup, const std::string& scratch_directory) {
  keep_only(given_channel);
  KeeperProcess keeper(cgroup, scratch_directory);
  keeper.serve();
  keeper.remove_scratch_directory();
  _exit(0);
}

}  // namespace ddprun
