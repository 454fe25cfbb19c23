#pragma once

#include <optional>
#include <string>
#include <type_traits>

#include "rendezvous/net/event_loop.hpp"
#include "rendezvous/protocol/framing.hpp"

namespace ddprun::net {

// Hands on the message in each whole frame, up to the first that cannot be read. Either handler may
// destroy the owner, so both are copies.
template <class Decode, class OnMessage, class OnJunk>
void deliver_messages(protocol::FrameReader& frames, const Lifetime& owner, Decode decode,
                      // NOLINTNEXTLINE(performance-unnecessary-value-param)
                      OnMessage on_message, OnJunk on_junk) {
  for (const auto alive = owner.watch(); !alive.expired();) {
    std::invoke_result_t<Decode, std::string> message;
    try {
      const std::optional<std::string> payload = frames.next();
      if (!payload) return;
      message = decode(*payload);
    } catch (const protocol::ProtocolError& error) {
      on_junk(error);
      return;
    }
    on_message(std::move(message));
  }
}

}  // namespace ddprun::net
