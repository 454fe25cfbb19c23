#include "worker_runtime/context/agent_link.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>

#include <fmt/core.h>

#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/protocol/text.hpp"
#include "worker_runtime/context/error.hpp"

namespace ddprun::runtime {
namespace {

[[noreturn]] void agent_is_gone() {
  throw Error("the connection to this node's agent closed", Blame::lost_peer);
}

}  // namespace

AgentLink::AgentLink(const Placement& placement, Duration timeout) : timeout_(timeout) {
  if (placement.agent_socket.empty()) return;
  // "@name" is the usual way to write a name in the abstract namespace, which begins with a NUL.
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length =
      placement.agent_socket.copy(address.sun_path, sizeof(address.sun_path));
  address.sun_path[0] = '\0';
  socket_.reset(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket_ || connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address),
                          offsetof(sockaddr_un, sun_path) + length) != 0) {
    throw Error(
        fmt::format("cannot reach ddprun's agent at {}: {}; a container around the worker must "
                    "share the host's network",
                    placement.agent_socket, error_text(errno)));
  }
  const timeval send_timeout{.tv_sec = timeout / 1s + 1};
  setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &send_timeout, sizeof(send_timeout));
  if (!tell(protocol::Hello{.rank = placement.rank})) agent_is_gone();
}

bool AgentLink::tell(const protocol::WorkerMessage& message) const {
  const std::string bytes = protocol::encode(message);
  for (std::size_t sent = 0; socket_ && sent < bytes.size();) {
    const ssize_t size =
        TEMP_FAILURE_RETRY(send(socket_.get(), &bytes[sent], bytes.size() - sent, MSG_NOSIGNAL));
    if (size < 0) return false;
    sent += size;
  }
  return static_cast<bool>(socket_);
}

void AgentLink::post(const std::string& key, const std::string& value) {
  if (key.size() > protocol::max_posting_key_bytes ||
      2 * value.size() > protocol::max_posting_hex_bytes) {
    throw Error(
        fmt::format("'{}' is too large to post to other ranks, at {} bytes", key, value.size()));
  }
  if (!tell(protocol::Posting{.key = key, .value = to_hex(value)})) agent_is_gone();
}

std::string AgentLink::fetch(int rank, const std::string& key) {
  if (!tell(protocol::Lookup{rank, key})) agent_is_gone();
  const TimePoint deadline = Clock::now() + timeout_;
  while (true) {
    while (const std::optional<std::string> payload = frames_.next()) {
      const protocol::WorkerMessage message = protocol::decode_worker_message(*payload);
      const auto* const posting = std::get_if<protocol::Posting>(&message);
      if (posting == nullptr || posting->rank != rank || posting->key != key) continue;
      if (!posting->value)
        throw Error(fmt::format("rank {} exited before it posted '{}'", rank, key),
                    Blame::lost_peer);
      return from_hex(*posting->value).value_or("");
    }
    if (Clock::now() >= deadline) {
      throw Error(fmt::format("rank {} did not post '{}' within {} s", rank, key, timeout_ / 1s),
                  Blame::timed_out);
    }
    pollfd readable{.fd = socket_.get(), .events = POLLIN};
    if (poll(&readable, 1, 100) <= 0) continue;
    std::array<char, 4096> buffer{};
    const ssize_t size = TEMP_FAILURE_RETRY(read(socket_.get(), buffer.data(), buffer.size()));
    if (size <= 0) agent_is_gone();
    frames_.feed({buffer.data(), static_cast<std::size_t>(size)});
  }
}

}  // namespace ddprun::runtime
