#pragma once

#include <string>
#include <vector>

#include "rendezvous/protocol/messages.hpp"

namespace ddprun::mpi {

// Each node's first rank, followed by the world size.
std::vector<int> rank_bounds(const std::vector<protocol::NodeRun>& layout);

// The value of PMI_process_mapping, from which MPI learns which ranks share memory.
std::string process_mapping(const std::vector<protocol::NodeRun>& layout);

// Differs between jobs and attempts, since MPI names its shared memory after it.
std::string world_name(const protocol::Assignment& node);

// The files that MPICH 5 may make on this node.
std::vector<std::string> mpich_shared_memory(const protocol::Assignment& node);

}  // namespace ddprun::mpi
