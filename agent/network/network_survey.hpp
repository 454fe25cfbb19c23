#pragma once

#include <string>
#include <vector>

#include "agent/network/interface_choice.hpp"
#include "rendezvous/protocol/messages.hpp"

namespace ddprun {

// The addresses at which other machines might reach this one.
std::vector<std::string> outward_addresses();

// The same, in the order in which peers should try them, and never empty.
std::vector<std::string> addresses_to_try(const std::string& preferred);

struct NetworkSurvey {
  NetworkFacts facts;
  std::vector<std::string> neighbour_addresses;  // where to try its port
};

// May block: --local-addr may be a name, and nccl.conf may be in a home on NFS.
NetworkSurvey survey_network(const protocol::Assignment& assignment);

}  // namespace ddprun
