#pragma once

// `ddprun check` is a job whose workers are ddprun itself. Rank 0 directs it, in numbered steps
// that the others answer, through the postings that any worker may exchange.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/protocol/time.hpp"

namespace ddprun::check {

// Where a node's link tests are served.
struct Door {
  std::string address;
  int port = 0;
  std::string token;
};

// Texts are empty where there is no such thing.
struct Profile {
  std::string host;
  int first_rank = 0;
  int workers = 1;
  bool assigns_gpus = false;
  Door door;

  std::string driver;
  std::string cuda;
  std::string libraries;
  std::string gpus;
  std::string interfaces;
  std::string limits;
  std::string shared_memory;

  std::vector<std::string> faults;
  std::string no_probe;  // why no all-reduce can be run here
};

struct Link {
  int from = 0;
  int to = 0;
  std::string problem;  // empty if it works
  Duration round_trip{};
  // In bytes a second; zero unless they were measured.
  std::int64_t one_connection = 0;
  std::int64_t many_connections = 0;
};

struct Order {
  enum class Kind { reach, bandwidth, all_reduce, end } kind = Kind::end;

  std::vector<Door> doors;   // by node
  std::vector<int> targets;  // for bandwidth, by node; its own number means none

  struct Team {
    std::vector<int> ranks;
    std::vector<std::string> variables;  // NAME=VALUE
  };
  std::vector<Team> teams;

  std::string report;  // with the end
};

struct Answer {
  std::vector<Link> links;

  // In the order in which they explain a team's failure.
  enum class Outcome { failed, hung, lost_peer, ok } outcome = Outcome::hung;
  std::string detail;  // why not, or the bus bandwidth
};

std::string encode(const Profile& profile);
std::string encode(const Order& order);
std::string encode(const Answer& answer);

// Throws ProtocolError.
template <class Message>
Message decode(std::string_view text);

}  // namespace ddprun::check
