#include "rendezvous/server/front_door.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "rendezvous/protocol/framing.hpp"
#include "rendezvous/server/store_server.hpp"

namespace ddprun {

void JunkLog::note(const std::string& address, const std::string& why) {
  constexpr int most_notes = 5;
  if (count_ == most_notes) return;
  complain_(fmt::format("dropped a connection from {}: {}{}", address, why,
                        ++count_ == most_notes ? " (further ones are not reported)" : ""));
}

FrontDoor::FrontDoor(std::unique_ptr<net::Listener> listener, JunkLog& junk)
    : listener_(std::move(listener)), junk_(junk) {
  listener_->accept([this](std::unique_ptr<net::Stream> stream) { greet(std::move(stream)); });
}

bool FrontDoor::has_silent_connection_from(const std::string& address) const {
  return std::ranges::any_of(
      silent_, [&](const auto& entry) { return entry.second->remote_address() == address; });
}

void FrontDoor::greet(std::unique_ptr<net::Stream> stream) {
  if (silent_.size() == max_silent_connections) silent_.erase(silent_.begin());
  const std::uint64_t id = next_id_++;
  stream->read({.on_data = [this, id](std::string_view bytes) { sort(id, bytes); },
                .on_closed = [this, id](const std::string&) { silent_.erase(id); }});
  silent_.emplace(id, std::move(stream));
}

void FrontDoor::sort(std::uint64_t id, std::string_view first_bytes) {
  std::unique_ptr<net::Stream> stream = std::move(silent_.extract(id).mapped());
  if (agents_ && first_bytes.front() == protocol::frame_magic.front()) {
    agents_(std::move(stream), first_bytes);
  } else if (store_clients_ && StoreServer::is_greeting(first_bytes.front())) {
    store_clients_(std::move(stream), first_bytes);
  } else {
    junk_.note(stream->remote_address(), "it speaks neither ddprun's protocol nor PyTorch's");
  }
}

}  // namespace ddprun
