#pragma once

// How a job that may restart outlives the node that hosts its server. A few of its nodes are
// voters. They keep a copy of what a new server would need, and elect one of themselves when the
// server is lost. docs/protocol.md has the exchange.

#include <compare>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/base/time.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun::protocol {

inline constexpr std::size_t most_voters = 7;

struct Voter {
  std::string id;  // as in its Join
  std::string host;
  std::string address;
  int port = 0;  // on which it votes, and serves if it is elected

  bool operator==(const Voter&) const = default;
};

// Orders rosters. Each election begins a new term.
struct Epoch {
  int term = 0;
  int number = 0;

  auto operator<=>(const Epoch&) const = default;
};

// What a new server needs to go on with the job.
struct JobProgress {
  int attempt = 0;  // the latest that may have begun
  int restarts = 0;
  int node_count = 0;
  int world_size = 0;
  std::optional<int> server_rank;  // the node rank of the server's node, if it has one
  Duration running_for{};
  Duration attempt_for{};
  Duration lost{};
  bool is_home_shared = false;
  std::vector<PastAttempt> earlier;  // only those that the receiver may lack
};

// From the server: who votes, and how far the job has come. Voters answer with Recorded.
struct Roster {
  Epoch epoch;
  int changes = 0;     // how often the voters have changed
  std::string secret;  // with which the job's nodes sign what they say to each other
  Voter server;
  std::vector<Voter> voters;
  std::vector<Voter> former;  // while the voters change, a decision needs both groups
  JobProgress progress;

  // Tells whether two nodes count the same voters.
  Epoch electorate() const { return {epoch.term, changes}; }
};

struct Recorded {
  Epoch epoch;
};

// To a node on a missing voter's machine. If the voter has ended, the answer is Departed, or from a
// node that has not joined, its next Join.
struct Inquiry {
  Voter voter;
};

// A voter's agent has ended for certain. Silence is never reported like this.
struct Departed {
  std::string id;
};

// From a server that has lost its majority, and so decides nothing more.
struct Resigned {
  Cause cause;
};

// To a node that has come to the wrong place. A loopback address means the sender's machine.
struct Referral {
  std::string address;
  int port = 0;
};

// From a node that has lost the server, to a voter. Answered by Ballot, on a connection of its own.
struct Canvass {
  enum class Purpose {
    search,   // are you the server?
    trial,    // would you vote for me?
    vote,     // vote for me in this term
    victory,  // I am the server in this term
  };

  Purpose purpose = Purpose::search;
  std::string from;
  int term = 0;  // the highest that the sender knows
  Epoch held;    // of its roster
  std::string signature;
};

struct Ballot {
  std::string from;
  std::string to;  // empty from an agent that is not of this job, and then the rest is unset too
  Canvass::Purpose purpose = Canvass::Purpose::search;
  int term = 0;
  bool is_granted = false;
  bool is_server = false;
  std::optional<Roster> newer;  // than the one that the canvasser holds; without the secret
  std::string signature;
};

}  // namespace ddprun::protocol
