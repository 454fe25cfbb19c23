#pragma once

// Where ranks stand in their collectives, as workers tell their agents and agents the server.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/base/time.hpp"

namespace ddprun {

struct Collective {
  std::int64_t number = 0;  // in its group, from 1
  std::string name;
  std::string size;  // empty for one whose ranks may pass different sizes
};

// A send or a receive that has not finished. In a batch, only the whole is known not to have.
struct Transfer {
  bool is_send = false;
  int peer = 0;  // its rank in the job
  std::string size;
  bool is_queued = false;  // its GPU is still busy with earlier work
  bool is_in_batch = false;
};

struct GroupProgress {
  // These and `of_replays` identify a group. PyTorch gives the parts of a split group one name.
  std::string name;
  int first_rank = 0;
  int size = 0;

  std::int64_t entered = 0;
  std::int64_t unfinished = 0;     // the oldest unfinished collective; zero if none
  bool is_guess = false;           // nothing records completions, so `unfinished` is the last one
  bool on_gpu = false;             // the host runs ahead, and may wait anywhere
  std::vector<Collective> recent;  // oldest first

  bool is_queued = false;  // the GPU is still busy with what comes before `unfinished`
  int stride = 0;          // between its ranks; zero if that is uneven or unknown
  std::vector<Transfer> transfers;

  // The numbers count replays of CUDA graphs that hold the group's collectives.
  bool of_replays = false;
  bool is_first_replay = false;  // of its graph, so nobody knows how long `unfinished` should take
};

// What a program gave init_process_group.
struct Identity {
  int rank = 0;
  int world_size = 0;
};

// A call of MPI or JAX that a rank is in. Only its native stack shows these, and they have no
// numbers that would tell one from the next.
enum class NativeCall {
  none,
  collective,
  receive,
  other,  // a send, or of unknown purpose
};

// What a worker reports about its own progress.
struct Position {
  std::string call;  // the communication function that its main thread is in
  bool is_initialising = false;
  std::vector<GroupProgress> groups;
  std::vector<std::string> stack;  // outermost first

  bool is_gpu_stuck = false;  // the GPU is stuck on work that needs no other rank
  bool is_host_free = false;  // whatever is unfinished on its GPU does not hold its program up
  bool uses_transfers = false;
  bool broke_routine = false;  // it has repeated itself so far, but never made its last two calls
  std::optional<Duration> since_last_call;
  std::string blind_spot;  // a source that should be there, and is not

  std::optional<Identity> joined_as;
  int groups_made = 0;                     // every rank must call new_group equally often
  std::string new_group;                   // the members of the one that it is making
  std::vector<std::string> recent_groups;  // those of its last calls, the latest first

  std::string error;                 // completes "rank 5 ...", as in "has a thread that died"
  std::vector<std::string> details;  // that error's lines, and other threads' and children's stacks
  bool should_move = false;          // it has trained, waits for a lock, or is on its way out
  bool serves = false;               // it waits for requests
  bool may_wait_in_store = false;    // its main thread calls a method such as the store has
  std::string phase;                 // of ddprun.phase
  std::optional<Duration> since_phase;        // zero in one that has time left
  NativeCall native_call = NativeCall::none;  // the agent adds this, and its name as `call`
};

enum class Activity { unknown, computing, sleeping, blocked_on_io, waiting, stopped, exited };

struct RankSnapshot {
  int rank = 0;
  int pid = 0;
  Activity activity = Activity::unknown;
  std::string doing;  // completes "rank 5 is ...", as in "blocked on I/O"
  Duration still_for{};
  bool is_idle = false;  // it has used no CPU and printed nothing in that time
  bool has_answered = false;
  Position position;       // for one that has exited, its last
  std::string gpu_fault;   // a fatal one
  std::string gpu_advice;  // advice for gpu_fault
  std::string gpu_warning;
  bool has_left = false;  // its program has ended, though its process may not have
  Duration idle_for{};    // without using a CPU, moving data or printing
  bool is_working = false;
  bool waits_for_process = false;  // its I/O is a wait for a child or on a pipe, and not storage
  std::vector<std::string>
      store_clients;       // its ends of its connections to the store, if it may wait there
  Duration dormant_for{};  // without its main thread waking
};

// The clients of PyTorch's store that wait for one key.
struct StoreWait {
  std::string key;
  std::vector<std::string> clients;  // as "address:port"
  Duration age{};                    // of the latest of their waits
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
