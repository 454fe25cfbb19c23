#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rendezvous/protocol/messages.hpp"
#include "simulation/timeline.hpp"

namespace ddprun::test {

enum class Fault {
  none,

  // Of one worker, unless the name says otherwise.
  exception,
  slow_unwinding,
  crash,
  exit_code,
  early_exit,
  stall,
  same_error_everywhere,
  two_faults,

  // Of the culprit's node.
  agent_killed,
  cut_off,
  operator_stop,

  // In how the culprit's node is started.
  repeated_node_rank,
  different_node_count,
  missing_program,
  never_starts,
};

// Trouble that must change no verdict. Its time counts from the start of the node's workers.
struct Nuisance {
  enum class Kind {
    reset,       // the connection breaks, and what is in flight is lost
    blip,        // nothing gets through for a while
    starvation,  // the agent does not run for a while
  };

  Kind kind = Kind::reset;
  int node = 0;
  Duration at{};
  Duration length{};
};

struct NodeScript {
  int workers = 1;
  int first_rank = 0;
  Duration starts_at{};
  SkewedClock clock;
};

struct Scenario {
  std::uint64_t seed = 0;
  std::vector<NodeScript> nodes;  // by node rank; node 0 hosts the server
  int world_size = 0;
  protocol::Timeouts timeouts;
  Duration longest_delay{};  // of a message

  Fault fault = Fault::none;
  int culprit = 0;
  int second_culprit = 0;
  Duration fault_at{};        // from the start of the culprit's workers; or how long they work
  bool peers_notice = false;  // the other ranks are in a collective, and fail in turn
  std::vector<Nuisance> nuisances;

  int node_of(int rank) const;
  bool is_set_up_mistake() const { return fault >= Fault::repeated_node_rank; }
  std::string describe() const;
};

Scenario make_scenario(std::uint64_t seed, int most_nodes, int least_nodes = 1);

}  // namespace ddprun::test
