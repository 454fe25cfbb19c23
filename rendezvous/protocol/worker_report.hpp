#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rendezvous/base/time.hpp"

namespace ddprun {

// What an agent found when it looked at one worker, before ddprun had signalled anything.
enum class Finding {
  running,
  paused,    // stopped by a signal or a debugger
  dying,     // exiting; its status is still to come
  leaving,   // its program has ended, but its process or wrapper has not
  finished,  // exited with 0

  not_started,
  raised,
  crashed,
  out_of_memory,
  mismatched,  // saw that ranks disagree, which does not say who is wrong
  exited,      // with a non-zero code and no known error

  unwinding,  // an exception is on its way out through clean-up code
  handling,   // an exception is in an `except` clause, and may go no further

  gpu_fault,  // its GPU has failed, and it shows no fault of its own
  ambiguous,  // an error that both culprits and victims get
  timed_out,
  lost_peer,
};

struct WorkerReport {
  int rank = 0;
  int local_rank = 0;
  int pid = 0;
  std::string gpu;  // its CUDA_VISIBLE_DEVICES entry, if it has one
  Finding finding = Finding::running;
  bool alive = true;
  Duration age{};  // how long before this report the finding came about
  int exit_code = 0;
  int signal = 0;
  std::string predicate;  // completes "rank 5 on gpu02 ...", as in "raised an exception"
  std::string summary;
  std::vector<std::string> evidence;
  std::string advice;
  bool is_hardware = false;
  bool is_yet_to_answer = false;           // it is running, and may be unwinding an exception
  bool may_yet_fail = false;               // it is running, and would report an exception
  bool has_left_mpi = false;               // it exited with 0 before MPI_Finalize
  bool misses_mpi_rank = false;            // it waits in MPI_Init for a rank that has exited
  std::optional<int> mpi_peers_exit_code;  // its abort makes peers exit with this, in silence

  bool operator==(const WorkerReport&) const = default;
};

}  // namespace ddprun
