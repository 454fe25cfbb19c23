#include "launcher/commands/run.hpp"

#include <algorithm>
#include <cstdio>

#include <fmt/core.h>

#include "agent/agent.hpp"
#include "agent/process/tool.hpp"
#include "launcher/cli/help.hpp"
#include "launcher/cli/usage_error.hpp"
#include "launcher/fan_out/fan_out_plan.hpp"
#include "launcher/fan_out/variables.hpp"
#include "launcher/plan/slurm_plan.hpp"
#include "launcher/report/dry_run.hpp"
#include "launcher/report/verdict_text.hpp"
#include "launcher/site/slurm_queries.hpp"
#include "launcher/site/slurm_tasks.hpp"

namespace ddprun {
namespace {

int print(const std::string& text) {
  return std::fputs(text.c_str(), stdout) < 0 ? exit_code::failure : 0;
}

// Where nodes share their output, the first gives the verdict, and the second stands in for it.
std::string epilogue(const RunPlan& plan, const std::optional<SlurmJob>& slurm,
                     const Verdict& verdict, bool is_shared) {
  const int voice = plan.agent.voice.value_or(0);
  const bool is_said_elsewhere = is_shared || verdict.stopped();
  if (voice == 0 || (voice == 1 && !is_said_elsewhere)) {
    return record_verdict(plan, slurm ? with_slurms_reason(verdict, *slurm) : verdict);
  }
  if (is_said_elsewhere) return {};
  return fmt::format("ddprun: {} gave up: {}\n", plan.agent.host,
                     printable(verdict.causes.front().summary));
}

int run_here(CommandLine& line, const std::optional<SlurmJob>& slurm,
             const Installation& installation) {
  std::vector<UniqueFd> other_tasks;
  if (slurm && slurm->step && slurm->step->tasks_here > 1 && !line.is_on("standalone")) {
    if (slurm->step->local_task > 0) {
      stand_by(*slurm, *slurm->step);
      return 0;
    }
    other_tasks = gather_other_tasks(*slurm, *slurm->step);
  }
  const std::optional<RunPlan> plan =
      slurm ? plan_under_slurm(line, *slurm, installation, environment_variable)
            : plan_run(line, installation, environment_variable);
  if (!plan) return 0;
  if (line.is_on("dry-run")) {
    const DryRun result = dry_run(line, *plan);
    return std::max(print(result.text), result.exit_code);
  }
  const auto conclude = [plan = *plan, slurm](const Verdict& verdict, bool is_shared) {
    return epilogue(plan, slurm, verdict, is_shared);
  };
  return run_agent(plan->agent, conclude).exit_code();
}

// A container on a job's only node has no srun, and no need of it.
bool can_do_without_srun(const SlurmJob& job) {
  return job.nodes == 1 && job.is_on_node &&
         (job.is_shell_in_step || !find_on_path("srun", environment_variable("PATH")));
}

}  // namespace

int run_command(const std::vector<std::string>& words,
                const std::optional<std::vector<std::string>>& srun_options) {
  CommandLine line = parse_command_line(words, environment_variable);
  if (line.is_on("help-all")) return print(full_help());
  if (line.is_on("help")) return print(short_help());
  if (line.is_on("version")) return print("ddprun " DDPRUN_VERSION "\n");
  apply_variables(line.variables);
  const Installation installation = find_installation();

  if (names_hosts(line)) {
    if (srun_options) throw UsageError("Slurm chooses the hosts; give srun --nodelist instead");
    const FanOut plan = plan_hosts(line, installation);
    return line.is_on("dry-run") ? print(dry_run_of_hosts(line, plan.run, plan.cast.hosts))
                                 : run_fan_out(plan);
  }

  const std::optional<SlurmJob> slurm = find_slurm_job();
  if (srun_options || (slurm && needs_srun(line, *slurm))) {
    const SrunCall call =
        plan_srun(slurm, nodes_for_srun(line, slurm),
                  srun_options.value_or(std::vector<std::string>()), environment_variable);
    if (srun_options || !can_do_without_srun(*slurm)) {
      const FanOut plan = plan_through_srun(line, installation, slurm, call, words);
      if (!line.is_on("dry-run")) return run_fan_out(plan);
      return print(fmt::format("ddprun: would run: {}\n",
                               shell_words(srun_words(call, installation, words))));
    }
  }
  return run_here(line, slurm, installation);
}

}  // namespace ddprun
