#include "launcher/site/srun_call.hpp"

#include <algorithm>
#include <cstdint>

#include <fmt/core.h>

#include "launcher/site/host_list.hpp"
#include "launcher/site/slurm_variables.hpp"
#include "rendezvous/protocol/text.hpp"

namespace ddprun {
namespace {

bool gives_any(const std::vector<std::string>& options,
               std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(options, [&](const std::string& option) {
    return std::ranges::any_of(starts,
                               [&](std::string_view start) { return option.starts_with(start); });
  });
}

// A step inherits GPUs per task, and with fewer tasks would get fewer. Their total undoes that.
std::string total_of_gpus_per_task(const SlurmVariables& slurm) {
  std::uint64_t tasks = 0;
  for (const int count : expand_counts(slurm.text("TASKS_PER_NODE"))) tasks += count;
  std::vector<std::string> totals;
  for (const std::string& entry : split(slurm.text("GPUS_PER_TASK"), ',')) {
    const std::size_t count_at = entry.rfind(':') + 1;
    const std::uint64_t each = parse_number<std::uint32_t>(entry.substr(count_at)).value_or(1);
    totals.push_back(entry.substr(0, count_at) + std::to_string(each * tasks));
  }
  return join(totals, ",");
}

}  // namespace

SrunCall plan_srun(const std::optional<SlurmJob>& job, std::optional<protocol::NodeRange> nodes,
                   const std::vector<std::string>& users_options,
                   const ReadVariable& read_variable) {
  const SlurmVariables slurm(read_variable);
  // ddprun ends the other nodes itself, and only after they have heard why.
  SrunCall call{.options = {"--kill-on-bad-exit=0", "--wait=0", "--disable-status", "--export=ALL"},
                .unset = {"SLURM_PTY_PORT"}};
  std::vector<std::string>& options = call.options;
  const bool lays_out_tasks = gives_any(users_options, {"-n", "--ntasks", "--gpus-per-task"});
  bool counts_gpus_over_job = false;
  if (!lays_out_tasks) options.emplace_back("--ntasks-per-node=1");

  if (job && !lays_out_tasks) {
    for (const char* name :
         {"NTASKS", "NPROCS", "NTASKS_PER_NODE", "NTASKS_PER_GPU", "NTASKS_PER_SOCKET",
          "NTASKS_PER_CORE", "CPUS_PER_TASK", "GPUS_PER_TASK", "TRES_PER_TASK", "GPU_BIND",
          "TRES_BIND", "DISTRIBUTION"}) {
      call.unset.push_back(fmt::format("SLURM_{}", name));
    }
    call.unset.emplace_back("SRUN_CPUS_PER_TASK");
    if (!gives_any(users_options, {"-c", "--cpus-per", "--exact"})) {
      options.insert(options.end(), {"--whole", "--cpu-bind=none"});
    }
    const bool chooses_gpus = gives_any(users_options, {"-G", "--gpus", "--gres"});
    counts_gpus_over_job = !chooses_gpus && (slurm.has("GPUS") || slurm.has("GPUS_PER_TASK"));
    if (!chooses_gpus && slurm.has("GPUS_PER_TASK")) {
      options.insert(options.end(), {"--gpus=" + total_of_gpus_per_task(slurm), "--gpu-bind=none"});
    }
  }
  if (job && job->is_shell_in_step) options.emplace_back("--overlap");
  // Nobody knows the share of such a total that fewer nodes hold, so then the others stand idle.
  if (nodes && !counts_gpus_over_job)
    options.push_back(fmt::format("--nodes={}-{}", nodes->min, nodes->max));
  options.insert(options.end(), users_options.begin(), users_options.end());
  return call;
}

}  // namespace ddprun
