#pragma once

// Where ranks stand in their collectives, as workers tell their agents and agents the server.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/protocol/time.hpp"

namespace ddprun {

struct Collective {
  std::int64_t number = 0;  // in its group, from 1
  std::string name;
  std::string size;  // empty for one whose ranks may pass different sizes
};

struct GroupProgress {
  // These three identify a group. PyTorch gives the parts of a split group one name.
  std::string name;
  int first_rank = 0;
  int size = 0;

  std::int64_t entered = 0;
  std::int64_t unfinished = 0;     // the oldest one that is; zero if there is none
  bool is_guess = false;           // nothing records completions, so `unfinished` is the last one
  bool on_gpu = false;             // the host runs ahead, and may wait anywhere
  std::vector<Collective> recent;  // oldest first
};

// A worker's own account.
struct Position {
  std::string call;  // the communication function that its main thread is in
  bool is_initialising = false;
  std::vector<GroupProgress> groups;
  std::vector<std::string> stack;  // outermost first
};

enum class Activity { unknown, computing, sleeping, blocked_on_io, waiting, stopped, exited };

struct Sighting {
  int rank = 0;
  int pid = 0;
  Activity activity = Activity::unknown;
  std::string doing;  // completes "rank 5 is ...", as in "blocked on I/O"
  Duration still_for{};
  bool is_idle = false;  // it has used no CPU and printed nothing in that time
  bool has_answered = false;
  Position position;  // for one that has exited, its last
  std::string gpu_fault;
};

// A communicator whose ranks have launched different collectives, according to NCCL.
struct NcclLag {
  struct Process {
    std::string address;
    int pid = 0;
    std::string launched;  // where it differs, as in "17 AllReduce"; empty if it does not answer
  };

  int size = 0;
  bool is_mismatch = false;  // the odd ones are not merely behind
  std::string launched;      // by the others
  std::vector<Process> odd_ones;
  Duration still_for{};
};

}  // namespace ddprun
