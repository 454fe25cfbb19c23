#include "rendezvous/net/local_socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>

namespace ddprun::net {
namespace {

UniqueFd open_local(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t size = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  UniqueFd local(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (local && attach(local.get(), reinterpret_cast<const sockaddr*>(&address),
                      offsetof(sockaddr_un, sun_path) + 1 + size) != 0) {
    local.reset();
  }
  return local;
}

}  // namespace

UniqueFd listen_local(const std::string& name) {
  UniqueFd listener = open_local(name, bind);
  if (listener && listen(listener.get(), SOMAXCONN) != 0) listener.reset();
  return listener;
}

UniqueFd connect_local(const std::string& name) {
  UniqueFd connection = open_local(name, connect);
  if (connection && !is_own_user(connection.get())) connection.reset();
  return connection;
}

bool is_own_user(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         (peer.uid == geteuid() || peer.uid == 0);
}

}  // namespace ddprun::net
