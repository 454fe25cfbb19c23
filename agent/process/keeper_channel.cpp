#include "agent/process/keeper_channel.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr std::size_t most_fds = 4;

struct Envelope {
  explicit Envelope(KeeperPacket& packet) : body{&packet, sizeof(packet)} {}

  iovec body;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(most_fds * sizeof(int))> control{};
  msghdr header{.msg_iov = &body,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

}  // namespace

bool send_packet(int socket, KeeperPacket packet, const std::vector<int>& fds) {
  Envelope envelope(packet);
  const std::size_t fd_bytes = std::min(fds.size(), most_fds) * sizeof(int);
  if (cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header); rights != nullptr && !fds.empty()) {
    rights->cmsg_len = CMSG_LEN(fd_bytes);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), fds.data(), fd_bytes);
  }
  envelope.header.msg_controllen = fds.empty() ? 0 : CMSG_SPACE(fd_bytes);
  return TEMP_FAILURE_RETRY(sendmsg(socket, &envelope.header, MSG_NOSIGNAL)) > 0;
}

ChannelState receive_packet(int socket, ReceivedPacket& received) {
  Envelope envelope(received.packet);
  const ssize_t size = recvmsg(socket, &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return ChannelState::empty;
  if (size <= 0) return ChannelState::closed;

  received.fds.clear();
  if (const cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header)) {
    std::vector<int> fds((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    if (!fds.empty()) std::memcpy(fds.data(), CMSG_DATA(rights), fds.size() * sizeof(int));
    for (const int fd : fds) received.fds.emplace_back(fd);
  }
  return ChannelState::packet;
}

// Each string is a tag letter, its text and a NUL.
UniqueFd store_command(const Command& command) {
  std::string bytes;
  const auto add = [&](char tag, const std::string& text) { ((bytes += tag) += text) += '\0'; };
  add('p', command.path);
  for (const std::string& argument : command.arguments) add('a', argument);
  for (const std::string& variable : command.environment) add('e', variable);
  for (const int cpu : command.cpus) add('c', std::to_string(cpu));

  UniqueFd file = open_in_memory("ddprun-command");
  // A write that `ulimit -f` cuts short sets no errno.
  errno = file ? EFBIG : errno;
  if (file && write(file.get(), bytes.data(), bytes.size()) != std::ssize(bytes)) file.reset();
  return file;
}

Command load_command(int fd) {
  std::string bytes(std::max<off_t>(lseek(fd, 0, SEEK_END), 0), '\0');
  bytes.resize(std::max<ssize_t>(pread(fd, bytes.data(), bytes.size(), 0), 0));
  Command command;
  for (std::string& text : split(bytes, '\0')) {
    if (text.empty()) continue;
    const char tag = text.front();
    text.erase(0, 1);
    switch (tag) {
      case 'p': command.path = std::move(text); break;
      case 'a': command.arguments.push_back(std::move(text)); break;
      case 'e': command.environment.push_back(std::move(text)); break;
      default: command.cpus.push_back(parse_number<int>(text).value_or(0));
    }
  }
  return command;
}

}  // namespace ddprun
