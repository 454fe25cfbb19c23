#include "agent/snapshots/rank_link.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace ddprun::snapshots {

RankLink::RankLink(net::EventLoop& loop, UniqueFd socket, Handlers handlers)
    : socket_(std::move(socket)), handlers_(std::move(handlers)) {
  watch_.emplace(loop, socket_.get(), [this] { on_readable(); });
}

void RankLink::on_readable() {
  std::array<char, 4096> bytes{};
  const ssize_t size = recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
  const auto hand_on = [this](with_rank::Message message) {
    handlers_.on_message(*this, std::move(message));
  };
  if (size > 0 &&
      !frames_.take({bytes.data(), static_cast<std::size_t>(size)}, decode_from_rank, hand_on)) {
    return;
  }
  watch_.reset();
  socket_.reset();
  loan_ = {};
  handlers_.on_closed(*this);
}

void RankLink::lend(std::vector<BufferPointer> buffers, std::vector<std::uint64_t> sizes) {
  std::vector<int> descriptors;
  descriptors.reserve(buffers.size());
  for (const BufferPointer& buffer : buffers) descriptors.push_back(buffer->descriptor());
  send(with_rank::Buffers{sizes}, descriptors);
  loan_ = {std::move(buffers), std::move(sizes)};
}

// An answer is short and the rank waits for it, so the socket always has room.
void RankLink::send(const with_rank::Message& message, const std::vector<int>& descriptors) {
  std::string bytes = protocol::frame(encode(message));
  iovec body{bytes.data(), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(most_parts * sizeof(int))> control{};
  msghdr header{.msg_iov = &body, .msg_iovlen = 1};
  if (const std::size_t size = descriptors.size() * sizeof(int); size > 0) {
    header.msg_control = control.data();
    header.msg_controllen = CMSG_SPACE(size);
    auto* const rights = reinterpret_cast<cmsghdr*>(control.data());
    rights->cmsg_len = CMSG_LEN(size);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), descriptors.data(), size);
  }
  if (socket_ && sendmsg(socket_.get(), &header, MSG_NOSIGNAL) < 0)
    shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace ddprun::snapshots
