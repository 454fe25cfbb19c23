#pragma once

// What goes into a job's Coordinator, and what comes out.

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/coordinator/joining_node.hpp"

namespace ddprun {

// Names one connection from an agent to the server.
using LinkId = std::uint64_t;

namespace coordinator {

struct Received {
  LinkId link = 0;
  LinkAddresses addresses;
  protocol::Envelope envelope;
  UserCheck identity;  // for a join
};
struct ForeignJoin {  // in a protocol version that cannot be read
  LinkId link = 0;
  std::string address;
  int version = 0;
};
struct Closed {
  LinkId link = 0;
};
struct Tick {};
struct Leaving {};  // the agent that the server is embedded in has finished
using Event = std::variant<Received, ForeignJoin, Closed, Tick, Leaving>;

struct Send {
  std::vector<LinkId> links;
  protocol::Message message;
  std::string job_id;  // JobRegistry fills in job_id and attempt
  int attempt = 0;
};
struct Close {  // closes the connection after pending messages are sent
  LinkId link = 0;
};
struct Log {  // a line for whoever runs the server
  std::string text;
};
using Action = std::variant<Send, Close, Log>;

}  // namespace coordinator

}  // namespace ddprun
