#include <algorithm>

#include "agent/frameworks/framework.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {

// These are torchrun's.
void add_pytorch_variables(const WorkerContext& worker, Environment& environment) {
  const auto& [config, node, place] = worker;
  const auto set = [&](const char* name, int value) { environment[name] = std::to_string(value); };
  set("RANK", node.first_rank + place.local_rank);
  set("WORLD_SIZE", node.world_size);
  set("LOCAL_RANK", worker.seen_local_rank());
  set("LOCAL_WORLD_SIZE", node.workers);
  set("GROUP_RANK", node.node_rank);
  set("GROUP_WORLD_SIZE", node.node_count);
  set("ROLE_RANK", node.role_first_rank + place.local_rank);
  set("ROLE_WORLD_SIZE", node.role_world_size);
  set("MASTER_PORT", node.master_port);
  set("TORCHELASTIC_RESTART_COUNT", node.restarts);
  set("TORCHELASTIC_MAX_RESTARTS", config.policy.max_restarts);
  set("DDPRUN_ATTEMPT", node.attempt);
  environment["ROLE_NAME"] = config.role;
  environment["MASTER_ADDR"] = node.master_address;
  environment["TORCHELASTIC_RUN_ID"] = config.rendezvous.job_id;
  environment["TORCHELASTIC_USE_AGENT_STORE"] =
      config.store == StoreHost::worker ? "False" : "True";
  environment["TORCHELASTIC_ERROR_FILE"] = place.error_file;
  environment["TORCHELASTIC_SIGNALS_TO_HANDLE"] = config.stop_signal_names;
  environment.try_emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  if (config.shares_threads) {
    std::string& threads = environment["OMP_NUM_THREADS"];
    threads = std::to_string(std::max(1, parse_number<int>(threads).value_or(1) / node.workers));
  }
  if (node.workers > 1) environment.try_emplace("OMP_NUM_THREADS", "1");
  // PyTorch 2.10 and earlier leave NCCL's flight recorder off. Later ones default to this size.
  if (place.pin && !config.python_hook_directory.empty() &&
      !environment.contains("TORCH_FR_BUFFER_SIZE"))
    environment.try_emplace("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000");
}

}  // namespace ddprun
