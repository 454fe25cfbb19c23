#include "rendezvous/coordinator/quorum.hpp"

#include <algorithm>

namespace ddprun {
namespace {

bool carries(const std::vector<protocol::Voter>& voters, const Departures& departures,
             const Agrees& agrees, bool wins_tie) {
  int lead = 0;
  for (const protocol::Voter& voter : voters) {
    if (departures.ended.contains(voter.id)) continue;
    const bool has_vanished = departures.vanished.contains(voter.id);
    wins_tie = wins_tie || has_vanished;
    lead += !has_vanished && agrees(voter.id) ? 1 : -1;
  }
  const auto has_ended = [&](const protocol::Voter& each) {
    return departures.ended.contains(each.id);
  };
  return lead > 0 || (lead == 0 && wins_tie) || std::ranges::all_of(voters, has_ended);
}

}  // namespace

bool is_majority(const protocol::Roster& roster, const Departures& departures,
                 const Agrees& agrees) {
  return carries(roster.voters, departures, agrees, false) &&
         carries(roster.former, departures, agrees, false);
}

bool is_half(const protocol::Roster& roster, const Departures& departures, const Agrees& agrees) {
  return carries(roster.voters, departures, agrees, true) &&
         carries(roster.former, departures, agrees, true);
}

std::vector<protocol::Voter> all_voters(const protocol::Roster& roster) {
  std::vector<protocol::Voter> all = roster.voters;
  for (const protocol::Voter& voter : roster.former) {
    if (!has_voter(roster.voters, voter.id)) all.push_back(voter);
  }
  return all;
}

bool has_voter(const std::vector<protocol::Voter>& voters, const std::string& id) {
  return std::ranges::count(voters, id, &protocol::Voter::id) > 0;
}

bool is_voter(const protocol::Roster& roster, const std::string& id) {
  return has_voter(roster.voters, id) || has_voter(roster.former, id);
}

}  // namespace ddprun
