#pragma once

// The PMIx server for Open MPI. It is a process of its own, so that libpmix's threads and faults
// stay out of the agent. They exchange lines on its stdin, with bytes and texts in hex:
//
//   to the agent                       from the agent
//   ready PORT | failed 0 TEXT
//   joined RANK | finalized RANK
//   aborted RANK TEXT CODE
//   complained RANK TEXT
//   unserved RANK TEXT
//   fence 0 BYTES                      fence 0 BYTES      of this node; of all
//   has RANK BYTES                                        a local rank's addresses
//   get RANK                           has RANK BYTES     another node's

#include <string>
#include <string_view>
#include <vector>

namespace ddprun::mpi {

inline constexpr std::string_view pmix_server_word = "--as-pmix-server";

struct PmixServerOptions {
  std::string library;  // that a rank has loaded; else the system's is used
  std::string world;
  std::string host;
  std::string directory;
  int node_rank = 0;
  std::vector<int> bounds;  // as from rank_bounds

  std::vector<std::string> words() const;
};

int run_pmix_server(const std::vector<std::string>& words);

}  // namespace ddprun::mpi
