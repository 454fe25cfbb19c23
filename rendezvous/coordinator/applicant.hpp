#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "rendezvous/protocol/messages.hpp"

namespace ddprun {

// The two ends of an agent's connection, as the server sees them. Both are empty for the agent
// that the server is embedded in.
struct LinkAddresses {
  std::string agent;
  std::string server;
};

struct Applicant {
  protocol::Join join;
  LinkAddresses addresses;
  std::uint64_t arrival = 0;
  std::optional<int> last_rank;  // if it was in the latest attempt
  std::string suspicion;         // why it is taken only if the job cannot do without it
};

}  // namespace ddprun
