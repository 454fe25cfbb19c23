#include "agent/process/standbys.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>

#include "agent/process/reaping.hpp"
#include "agent/process/spawn.hpp"
#include "rendezvous/base/descriptors.hpp"

namespace ddprun {
namespace {

constexpr std::string_view ready_word = "ready";
constexpr std::string_view taken_word = "taken";
constexpr Duration time_to_take = 1s;

std::string hear(const UniqueFd& socket, Duration patience) {
  pollfd readable{.fd = socket.get(), .events = POLLIN};
  std::array<char, 512> buffer{};
  if (poll(&readable, 1, static_cast<int>(patience / 1ms)) <= 0) return {};
  const ssize_t size = recv(socket.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  return {buffer.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
}

bool has_said_ready(const UniqueFd& socket) {
  std::string word(ready_word.size() + 1, '\0');
  word.resize(
      std::max<ssize_t>(recv(socket.get(), word.data(), word.size(), MSG_DONTWAIT | MSG_PEEK), 0));
  return word == ready_word;
}

}  // namespace

// The socket is all three streams. Python remembers whether they can seek, and pipes cannot either.
bool Standbys::prepare(int worker, Command command) {
  if (waiting_.contains(worker)) return true;
  auto [near, far] = open_socket_pair(SOCK_SEQPACKET);
  if (!near) return false;
  const int pid = spawn(command, {far.get(), far.get(), far.get()}, {}).pid;
  if (pid != 0) waiting_[worker] = {pid, std::move(near), std::move(command)};
  return pid != 0;
}

Standbys::Release Standbys::release(int worker, const Command& command,
                                    const std::vector<UniqueFd>& order) {
  const auto found = waiting_.find(worker);
  if (found == waiting_.end()) return {};
  const UniqueFd& socket = found->second.socket;
  // Whatever Python printed as it started comes first. One that is still importing is kept.
  while (!has_said_ready(socket)) {
    if (hear(socket, 0s).empty()) return {};
  }
  hear(socket, 0s);
  const Standby standby = std::move(waiting_.extract(found).mapped());
  std::vector<int> fds;
  fds.reserve(order.size());
  for (const UniqueFd& fd : order) fds.push_back(fd.get());
  const bool fits =
      standby.command.arguments == command.arguments && standby.command.cpus == command.cpus;
  const std::string answer =
      fits && send_packet(standby.socket.get(), {}, fds) ? hear(standby.socket, time_to_take) : "";
  if (answer == taken_word) return {standby.pid};
  kill(standby.pid, SIGKILL);
  return {.why_cold = answer};
}

std::optional<Standbys::Loss> Standbys::on_exit(int pid) {
  const auto found = std::ranges::find(waiting_, pid, [](auto& each) { return each.second.pid; });
  if (found == waiting_.end()) return std::nullopt;
  Loss loss{found->first};
  for (std::string words; !(words = hear(found->second.socket, 0s)).empty();)
    loss.last_words = words == ready_word ? "" : words;
  waiting_.erase(found);
  return loss;
}

std::vector<int> Standbys::living() {
  std::erase_if(waiting_, [](auto& each) { return reap_child(each.second.pid) != 0; });
  std::vector<int> pids;
  pids.reserve(waiting_.size());
  for (const auto& [worker, standby] : waiting_) pids.push_back(standby.pid);
  return pids;
}

}  // namespace ddprun
