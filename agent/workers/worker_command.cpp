#include "agent/workers/worker_command.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "agent/accelerators/vendor.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/base/placeholders.hpp"
#include "rendezvous/protocol/worker_messages.hpp"

namespace ddprun {
namespace {

constexpr std::array frameworks{add_pytorch_variables, add_mpi_variables, add_python_hook};

// Libraries expect SLURM_PROCID and the like to describe the rank, not the agent's Slurm task.
void describe_as_slurm_task(Environment& environment, const protocol::Assignment& node) {
  for (const auto& [slurms, ours] : {std::pair("SLURM_PROCID", "RANK"),
                                     {"SLURM_LOCALID", "LOCAL_RANK"},
                                     {"SLURM_NODEID", "GROUP_RANK"},
                                     {"SLURM_NNODES", "GROUP_WORLD_SIZE"},
                                     {"SLURM_NTASKS", "WORLD_SIZE"},
                                     {"SLURM_NPROCS", "WORLD_SIZE"}}) {
    environment[slurms] = environment.at(ours);
  }
  environment["SLURM_NTASKS_PER_NODE"] = std::to_string(node.workers);
}

void add_gpu_variables(Environment& environment, const std::optional<GpuPin>& pin) {
  environment.erase("DDPRUN_GPU_INDEX");
  environment.erase("DDPRUN_GPU_UUID");
  if (!pin) return;
  for (const auto& [name, value] : gpu_vendor().variables_for(*pin)) environment[name] = value;
  environment["DDPRUN_GPU_INDEX"] = std::to_string(pin->ordinal);
  if (!pin->gpu.uuid.empty()) environment["DDPRUN_GPU_UUID"] = pin->gpu.uuid;
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (const std::string& text : environment_entries()) {
    if (const std::size_t equals = text.find('='); equals != std::string_view::npos) {
      environment.try_emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

Command worker_command(const AgentConfig& config, const protocol::Assignment& assignment,
                       const WorkerPlace& place, Environment environment) {
  const WorkerContext worker{config, assignment, place};
  for (const auto add_variables : frameworks) add_variables(worker, environment);
  add_gpu_variables(environment, place.pin);
  if (config.slurm.describes_workers) describe_as_slurm_task(environment, assignment);
  environment[protocol::agent_socket_variable] = place.agent_socket;
  environment.erase(protocol::snapshot_socket_variable);
  if (!place.snapshot_socket.empty())
    environment[protocol::snapshot_socket_variable] = place.snapshot_socket;

  const Program& program = config.program;
  Command command{.path = program.path, .arguments = program.invocation};
  if (!program.local_rank_flag.empty()) {
    command.arguments.push_back(program.local_rank_flag + "=" +
                                std::to_string(worker.seen_local_rank()));
  }
  for (const std::string& argument : program.arguments) {
    command.arguments.push_back(
        fill_placeholders(argument, {{"local_rank", std::to_string(place.local_rank)}}));
  }
  command.environment.reserve(environment.size());
  for (const auto& [name, value] : environment) {
    std::string& entry = command.environment.emplace_back();
    entry.reserve(name.size() + 1 + value.size());
    entry.append(name).append("=").append(value);
  }
  return command;
}

// Removes the attempt's variables, with which a preloaded module could join or disturb the running
// attempt. The hook recognises a standby by the absence of the last one listed.
Command standby_command(Command worker) {
  constexpr std::array<std::string_view, 9> of_an_attempt{"PMI_PORT=",
                                                          "PMIX_NAMESPACE=",
                                                          "PMIX_SERVER_URI",
                                                          "MASTER_PORT=",
                                                          "TORCHELASTIC_RESTART_COUNT=",
                                                          "TORCHELASTIC_ERROR_FILE=",
                                                          "DDPRUN_ATTEMPT=",
                                                          "DDPRUN_CRASH_FILE=",
                                                          "DDPRUN_AGENT_SOCKET="};
  std::erase_if(worker.environment, [&](const std::string& entry) {
    return std::ranges::any_of(of_an_attempt, [&](auto name) { return entry.starts_with(name); });
  });
  return worker;
}

}  // namespace ddprun
