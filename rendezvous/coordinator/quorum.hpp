#pragma once

// Who has to agree before a job goes on. The server and the nodes that would replace it both count
// with these rules, which is why they cannot both succeed.

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "rendezvous/protocol/takeover_messages.hpp"

namespace ddprun {

// The voters whose agents are known to have ended, by id.
struct Departures {
  // Reported by someone who can tell that they had not gone on elsewhere first. They do not count.
  std::set<std::string> ended;
  // Found gone later. They count, but cannot be in the other half, so they break a tie.
  std::set<std::string> vanished;

  bool has(const std::string& id) const { return ended.contains(id) || vanished.contains(id); }
};

using Agrees = std::function<bool(const std::string& id)>;

// Enough to elect a server, or to change the voters: more than half.
bool is_majority(const protocol::Roster& roster, const Departures& departures,
                 const Agrees& agrees);

// Enough for the server to go on: half, since the rest can then elect nobody.
bool is_half(const protocol::Roster& roster, const Departures& departures, const Agrees& agrees);

// Those of both groups, each once.
std::vector<protocol::Voter> all_voters(const protocol::Roster& roster);
bool has_voter(const std::vector<protocol::Voter>& voters, const std::string& id);
bool is_voter(const protocol::Roster& roster, const std::string& id);

// What the winner of an election starts its server with.
struct Inheritance {
  protocol::Roster roster;  // the old server's last, with every earlier attempt
  int term = 0;
  Departures departures;
  std::string how_lost;  // of the old server; completes "it ..."
};

}  // namespace ddprun
