#pragma once

#include <optional>
#include <string>

namespace ddprun::runtime {

// Where this worker stands in its job. Without a launcher it is the only rank.
struct Placement {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  std::string master_address = "127.0.0.1";
  std::optional<int> gpu_index;
  std::string gpu_uuid;  // empty if the agent did not know it
  std::string agent_socket;
};

// From the environment. Throws Error.
Placement read_placement();

}  // namespace ddprun::runtime
