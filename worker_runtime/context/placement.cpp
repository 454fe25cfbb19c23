#include "worker_runtime/context/placement.hpp"

#include <fmt/core.h>

#include "rendezvous/protocol/text.hpp"
#include "worker_runtime/context/error.hpp"

namespace ddprun::runtime {
namespace {

std::optional<int> read_count(const char* name) {
  const std::optional<std::string> text = environment_variable(name);
  if (!text) return std::nullopt;
  const std::optional<int> count = parse_number<int>(*text);
  if (count < 0) throw Error(fmt::format("{} must be a whole number, not '{}'", name, *text));
  return count;
}

}  // namespace

Placement read_placement() {
  Placement placement{
      .rank = read_count("RANK").value_or(0),
      .world_size = read_count("WORLD_SIZE").value_or(1),
      .local_rank = read_count("LOCAL_RANK").value_or(0),
      .gpu_index = read_count("DDPRUN_GPU_INDEX"),
      .gpu_uuid = environment_variable("DDPRUN_GPU_UUID").value_or(""),
      .agent_socket = environment_variable(protocol::agent_socket_variable).value_or("")};
  placement.master_address = environment_variable("MASTER_ADDR").value_or(placement.master_address);
  if (placement.rank >= placement.world_size) {
    throw Error(
        fmt::format("RANK is {}, but WORLD_SIZE is {}", placement.rank, placement.world_size));
  }
  if (placement.world_size > 1 && placement.agent_socket.empty()) {
    throw Error(fmt::format("WORLD_SIZE is {}, but {} is not set; start this program with ddprun",
                            placement.world_size, protocol::agent_socket_variable));
  }
  return placement;
}

}  // namespace ddprun::runtime
