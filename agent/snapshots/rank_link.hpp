#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "agent/snapshots/buffer_pool.hpp"
#include "agent/snapshots/messages.hpp"
#include "rendezvous/net/event_loop.hpp"
#include "rendezvous/protocol/framing.hpp"
#include "rendezvous/protocol/snapshot_page.hpp"

namespace ddprun::snapshots {

using Page = protocol::SnapshotPage;

// The agent's end of one rank's connection.
class RankLink {
 public:
  struct Handlers {
    std::function<void(RankLink&, with_rank::Message)> on_message;
    std::function<void(RankLink&)> on_closed;
  };

  // Throws std::system_error.
  RankLink(net::EventLoop& loop, UniqueFd socket, Handlers handlers);

  Page& page() const { return *reinterpret_cast<Page*>(page_.data()); }
  bool is_open() const { return static_cast<bool>(socket_); }

  void start(const with_rank::Start& message) { send(message, {page_.descriptor()}); }
  // The rank may use the buffers until its next message.
  void lend(std::vector<BufferPointer> buffers, std::vector<std::uint64_t> sizes);

  struct Loan {
    std::vector<BufferPointer> buffers;
    std::vector<std::uint64_t> sizes;
  };
  Loan take_back() { return std::exchange(loan_, {}); }

 private:
  void on_readable();
  void send(const with_rank::Message& message, const std::vector<int>& descriptors);

  UniqueFd socket_;
  Handlers handlers_;
  Buffer page_{sizeof(Page)};
  Loan loan_;
  protocol::FrameReader frames_{most_message_bytes};
  std::optional<net::ReadWatch> watch_;
};

}  // namespace ddprun::snapshots
