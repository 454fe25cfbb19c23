#include "worker_runtime/context/read_placement.hpp"

#include <unistd.h>

#include <cstdio>

#include <fmt/core.h>

#include "ddprun/error.hpp"
#include "rendezvous/base/text.hpp"
#include "worker_runtime/context/backend_loader.hpp"

namespace ddprun::runtime {
namespace {

std::optional<int> read_count(const char* name) {
  const std::optional<std::string> text = environment_variable(name);
  if (!text) return std::nullopt;
  const std::optional<int> count = parse_number<int>(*text);
  if (count < 0) throw Error(fmt::format("{} must be a whole number, not '{}'", name, *text));
  return count;
}

// With no agent to assign one, a program takes the first GPU, as any CUDA program does.
bool finds_gpu_by_itself() {
  const std::string visible = environment_variable("CUDA_VISIBLE_DEVICES").value_or("all");
  return !visible.empty() && visible != "-1" && access("/dev/nvidiactl", R_OK | W_OK) == 0 &&
         has_gpu_backend();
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
  if (placement.agent_socket.empty() && !placement.gpu_index && finds_gpu_by_itself())
    placement.gpu_index = 0;
  if (placement.gpu_index && environment_variable("DDPRUN_GPU_VENDOR") == "amd") {
    placement.gpu_index.reset();
    placement.gpu_uuid.clear();
    if (placement.rank == 0) {
      std::fputs(
          "warning: ddprun's runtime has no code for AMD GPUs, so this program runs on the CPU\n",
          stderr);
    }
  }
  return placement;
}

}  // namespace ddprun::runtime
