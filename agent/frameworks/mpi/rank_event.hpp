#pragma once

#include <string>

namespace ddprun::mpi {

// What a rank's MPI library has told its launcher.
struct RankEvent {
  enum class Kind {
    joined,
    finalized,
    complained,  // of an error, which may be followed by an abort
    aborted,
    unserved,  // it needs what ddprun cannot give
    missed,    // it is on another node, and exited without taking part
  };

  Kind kind = Kind::joined;
  int rank = 0;
  int code = 0;      // of an abort
  std::string text;  // a message, or what is needed
  bool is_of_pmi_1 = false;
};

}  // namespace ddprun::mpi
