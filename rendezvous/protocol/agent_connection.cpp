#include "rendezvous/protocol/agent_connection.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <system_error>

#include "rendezvous/protocol/codec.hpp"

namespace ddprun::protocol {

AgentConnection::AgentConnection(const std::string& address, const Hello& hello)
    : socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  // "@name" is the usual way to write a name in the abstract namespace, which begins with a NUL.
  sockaddr_un place{.sun_family = AF_UNIX};
  const std::size_t length = address.copy(place.sun_path, sizeof(place.sun_path));
  place.sun_path[0] = '\0';
  const timeval send_timeout{.tv_sec = 60};
  if (!socket_ ||
      setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &send_timeout, sizeof(send_timeout)) !=
          0 ||
      connect(socket_.get(), reinterpret_cast<const sockaddr*>(&place),
              offsetof(sockaddr_un, sun_path) + length) != 0 ||
      !tell(hello)) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot reach ddprun's agent at " + address);
  }
}

bool AgentConnection::tell(const WorkerMessage& message) {
  const std::string bytes = encode(message);
  const std::scoped_lock lock(sending_);
  for (std::size_t sent = 0; sent < bytes.size();) {
    const ssize_t size =
        TEMP_FAILURE_RETRY(send(socket_.get(), &bytes[sent], bytes.size() - sent, MSG_NOSIGNAL));
    if (size < 0) return false;
    sent += size;
  }
  return true;
}

std::optional<WorkerMessage> AgentConnection::receive(TimePoint deadline) {
  while (!is_closed_) {
    if (const std::optional<std::string> payload = frames_.next())
      return decode_worker_message(*payload);
    const Duration left = std::min<Duration>(deadline - Clock::now(), 1h);
    if (left <= 0s) break;
    pollfd readable{.fd = socket_.get(), .events = POLLIN};
    if (poll(&readable, 1, static_cast<int>(left / 1ms) + 1) <= 0) continue;
    std::array<char, 4096> buffer{};
    const ssize_t size = TEMP_FAILURE_RETRY(read(socket_.get(), buffer.data(), buffer.size()));
    is_closed_ = size <= 0;
    if (size > 0) frames_.feed({buffer.data(), static_cast<std::size_t>(size)});
  }
  return std::nullopt;
}

void AgentConnection::stop_receiving() const { shutdown(socket_.get(), SHUT_RD); }

}  // namespace ddprun::protocol
