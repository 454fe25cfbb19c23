#pragma once

#include <cstdint>
#include <limits>

#include <nlohmann/json.hpp>

#include "rendezvous/protocol/framing.hpp"

namespace ddprun::protocol {

// A whole number that is not negative. The library's own `get` would cast any number unchecked.
template <class Count>
Count read_count(const nlohmann::json& json, Count most = std::numeric_limits<Count>::max()) {
  if (!json.is_number_unsigned() || json.get<std::uint64_t>() > static_cast<std::uint64_t>(most))
    throw ProtocolError("a number is out of range");
  return json.get<Count>();
}

}  // namespace ddprun::protocol
