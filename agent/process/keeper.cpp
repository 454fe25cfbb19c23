#include "agent/process/keeper.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <tuple>
#include <utility>

#include "agent/process/keeper_main.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/sweep.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

using Kind = KeeperPacket::Kind;

// Few enough to always fit the socket's buffer, so that sending never blocks.
constexpr int most_unanswered_orders = 16;

}  // namespace

Keeper::Keeper(const CgroupPath& cgroup, std::string scratch_directory)
    : scratch_directory_(std::move(scratch_directory)),
      // `helper & exec ddprun` leaves us a child that is not the job's.
      inherited_children_(proc::children_of(getpid())) {
  const auto give_up = [this](const char* what) {
    const int error = errno;
    rmdir(scratch_directory_.c_str());
    throw std::system_error(error, std::generic_category(), what);
  };
  UniqueFd far_end;
  std::tie(channel_, far_end) = open_socket_pair(SOCK_SEQPACKET);
  if (!channel_) give_up("cannot create a socket pair");
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  pid_ = fork();
  if (pid_ < 0) give_up("cannot start a process");
  if (pid_ == 0) run_keeper(far_end.get(), cgroup, scratch_directory_);
}

// An idle keeper exits as soon as the channel closes. One that was asked to sweep and has not
// answered may be stuck, and is not waited for; nor is a slow removal of the scratch directory.
Keeper::~Keeper() {
  watch_.reset();
  if (sweep_requested_ && !is_gone_) return;
  if (!is_gone_) kill(pid_, SIGCONT);
  shutdown(channel_.get(), SHUT_WR);
  pollfd closed{.fd = channel_.get()};
  if (poll(&closed, 1, timing::blocked_output / 1ms) > 0) waitpid(pid_, nullptr, 0);
}

bool Keeper::send(KeeperPacket packet, const std::vector<int>& fds) const {
  packet.attempt = attempt_;
  return send_packet(channel_.get(), packet, fds);
}

void Keeper::attach(net::EventLoop& loop, Handlers handlers) {
  loop_ = &loop;
  ++attempt_;
  unanswered_orders_ = 0;
  handlers_ = std::move(handlers);
  if (!watch_ && !is_gone_) watch_.emplace(loop, channel_.get(), [this] { read_now(); });
}

void Keeper::spawn(int worker, Command command, std::array<UniqueFd, 3> standard_streams) {
  orders_.push_back({worker, std::move(command), std::move(standard_streams)});
  send_orders();
}

void Keeper::send_orders() {
  while (!orders_.empty() && unanswered_orders_ < most_unanswered_orders) {
    const Order order = std::move(orders_.front());
    orders_.pop_front();
    const UniqueFd command = store_command(order.command);
    const auto& [in, out, err] = order.standard_streams;
    if (command && send({.kind = Kind::spawn, .worker = order.worker},
                        {command.get(), in.get(), out.get(), err.get()})) {
      ++unanswered_orders_;
    } else if (errno != EPIPE) {
      handlers_.on_not_spawned(order.worker, errno);
    }
  }
}

void Keeper::dismiss_standbys() { send({.kind = Kind::dismiss}, {}); }

void Keeper::remove_in_sweep(const std::string& path) {
  send(KeeperPacket{.kind = Kind::leftover}.saying(path));
}

void Keeper::stand_by(int worker, const Command& command) {
  if (const UniqueFd file = store_command(command))
    send({.kind = Kind::stand_by, .worker = worker}, {file.get()});
}

void Keeper::sweep(Duration linger, bool is_last) {
  orders_.clear();
  is_last_sweep_ = is_last;
  sweep_requested_ = true;
  swept_attempt_ = attempt_;
  if (is_gone_) {
    sweep_in_its_place();
  } else {
    send({.kind = is_last ? Kind::sweep : Kind::clear, .linger = linger});
  }
}

void Keeper::read_now() {
  while (!is_gone_) {
    ReceivedPacket received;
    const ChannelState state = receive_packet(channel_.get(), received);
    if (state == ChannelState::empty) return;
    if (state == ChannelState::packet) {
      handle(received);
      continue;
    }
    is_gone_ = true;
    watch_.reset();
    if (sweep_requested_) sweep_in_its_place();
    handlers_.on_lost();
  }
}

void Keeper::handle(ReceivedPacket& received) {
  const KeeperPacket& packet = received.packet;
  const bool concerns_no_attempt =
      packet.kind == Kind::signalled || packet.kind == Kind::standby_lost;
  if (packet.attempt != attempt_ && !concerns_no_attempt) {
    if (packet.kind == Kind::swept && packet.attempt == swept_attempt_) sweep_requested_ = false;
    return;
  }
  switch (packet.kind) {
    case Kind::spawned:
      --unanswered_orders_;
      handlers_.on_spawned(
          packet.worker,
          {packet.pid, received.fds.empty() ? UniqueFd() : std::move(received.fds[0])});
      break;
    case Kind::not_spawned:
      --unanswered_orders_;
      handlers_.on_not_spawned(packet.worker, packet.status);
      break;
    case Kind::exited: handlers_.on_exited(packet.worker, packet.status, packet.at); break;
    case Kind::signalled: handlers_.on_signalled(packet.status); break;
    case Kind::survivor: survivors_.emplace_back(packet.text.data()); break;
    case Kind::swept:
      sweep_requested_ = false;
      is_gone_ = is_last_sweep_;
      if (is_gone_) watch_.reset();
      handlers_.on_swept(std::exchange(survivors_, {}));
      break;
    case Kind::standby_lost: handlers_.on_standby_lost(packet.worker, packet.text.data()); break;
    case Kind::standby_unfit: handlers_.on_standby_unfit(packet.worker, packet.text.data()); break;
    case Kind::spawn:
    case Kind::stand_by:
    case Kind::dismiss:
    case Kind::leftover:
    case Kind::clear:
    case Kind::sweep: break;
  }
  send_orders();
}

// The keeper's descendants became ours when it died, because this process is a subreaper too.
void Keeper::sweep_in_its_place() {
  net::run_in_background(
      *loop_, lifetime_,
      [spared = inherited_children_, scratch = scratch_directory_] {
        std::vector<std::string> survivors = sweep_descendants({.spared = spared});
        net::within(timing::blocked_output, [scratch] {
          std::error_code ignored;
          return !scratch.empty() && std::filesystem::remove_all(scratch, ignored) > 0;
        });
        return survivors;
      },
      [this](std::vector<std::string> survivors) { handlers_.on_swept(std::move(survivors)); });
}

}  // namespace ddprun
