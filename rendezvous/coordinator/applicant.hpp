#pragma once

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
};

}  // namespace ddprun
