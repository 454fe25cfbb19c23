#include "launcher/commands/run_here.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include <fmt/core.h>

#include "agent/core/agent.hpp"
#include "agent/process/signals.hpp"
#include "launcher/backends/run_node.hpp"
#include "launcher/backends/srun_link.hpp"
#include "launcher/commands/printing.hpp"
#include "launcher/options/config_file.hpp"
#include "launcher/options/key_file.hpp"
#include "launcher/plan/rendezvous_plan.hpp"
#include "launcher/plan/site_plan.hpp"
#include "launcher/plan/slurm_plan.hpp"
#include "launcher/render/dry_run.hpp"
#include "launcher/render/report_file.hpp"
#include "launcher/render/verdict_text.hpp"
#include "launcher/sites/slurm/slurm_processes.hpp"
#include "launcher/sites/slurm/slurm_queries.hpp"
#include "launcher/sites/slurm/slurm_tasks.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/net/tls.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

struct UnderSlurm {
  SlurmJob job;
  StepCaller launcher;
  std::shared_ptr<const LocalSrun> srun;
};

// When nodes share their output, console rank 0 prints the verdict, and rank 1 is its fallback.
Epilogue plan_epilogue(const RunPlan& plan, const std::optional<UnderSlurm>& slurm,
                       const Ending& ending) {
  Epilogue epilogue{ending.verdict};
  const bool is_said_elsewhere = ending.is_shared || ending.verdict.stopped();
  if (ending.console_rank > (is_said_elsewhere ? 0 : 1)) {
    if (is_said_elsewhere || ending.verdict.succeeded()) return epilogue;
    epilogue.text = [host = plan.agent.host](const Verdict& verdict) {
      return fmt::format("ddprun: {} gave up: {}\n", host,
                         printable(verdict.causes.front().summary));
    };
    return epilogue;
  }
  advise_on_meeting(plan, epilogue.verdict);
  epilogue.files = report_files(plan);
  epilogue.text = verdict_text;
  if (!slurm) return epilogue;

  if (plan.agent.slurm.requeues)
    epilogue.verdict = requeued_if_out_of_time(ending.verdict, slurm->job);
  epilogue.verdict = with_slurms_reason(epilogue.verdict, slurm->job);
  if (const std::optional<SlurmStep>& step = slurm->job.step; step && slurm->launcher.port != 0)
    epilogue.files.push_back(slurm->launcher.verdict_for(step->srun_address, ending.status.job_id));
  if (slurm->srun && ending.verdict.stopped() && slurm->srun->is_gone_soon()) {
    epilogue.text = Epilogue().text;
    epilogue.files.push_back(
        {slurm->srun->stderr_path, [srun = slurm->srun](const Verdict& verdict, bool is_draft) {
           return is_draft ? "" : srun->append(verdict_text(verdict));
         }});
  }
  return epilogue;
}

// Without --key-file, chooses how this node proves to the others that it runs as the same user.
void find_credentials(const std::optional<UnderSlurm>& slurm, bool meets_as_step,
                      AgentConfig& config) {
  RendezvousConfig& rendezvous = config.rendezvous;
  if (!rendezvous.key.empty() || rendezvous.loopback_only) return;
  if (slurm && !slurm->launcher.secret.empty() && meets_as_step) {
    net::load_tls();
    rendezvous.key = slurm->launcher.secret;
    return;
  }
  if (slurm) rendezvous.munge_socket = find_munge_socket();
  if (rendezvous.endpoint.is_loopback()) return;
  const std::string path = home_secret_path();
  const auto secret = net::within(timing::blocked_output, std::bind_front(home_secret, path));
  rendezvous.home_secret = secret.value_or("");
  if (!secret) {
    config.notes.push_back(
        fmt::format("warning: {} did not answer, so {} joins without it", path, config.host));
  }
}

// The agent would pass SIGHUP on as it came, and programs save their work on SIGTERM.
void take_hangup_as_sigterm(std::vector<int>& stop_signals) {
  if (std::ranges::count(stop_signals, SIGTERM) > 0 && std::erase(stop_signals, SIGHUP) > 0)
    take_as_sigterm(SIGHUP);
}

}  // namespace

int run_here(JobSpec& spec, const std::optional<SlurmJob>& job, const Installation& installation) {
  std::optional<UnderSlurm> slurm;
  if (job) slurm = {*job, StepCaller::take_from_environment()};
  std::vector<UniqueFd> other_tasks;
  if (job && job->step && job->step->tasks_here > 1 && !spec.standalone) {
    if (job->step->local_task > 0) {
      stand_by(*job, *job->step);
      return 0;
    }
    other_tasks = gather_other_tasks(*job, *job->step);
  }
  const bool meets_as_step = job && job->step && !spec.names_endpoint();
  std::optional<RunPlan> plan =
      job ? plan_under_slurm(spec, *job, installation, environment_variable)
          : plan_run(spec, installation, environment_variable);
  if (!plan) return 0;
  if (spec.dry_run) {
    const DryRun result = dry_run(spec, *plan);
    return std::max(print(result.text), result.exit_code);
  }
  if (spec.last_signal == SIGHUP) take_hangup_as_sigterm(plan->agent.stop_signals);
  find_credentials(slurm, meets_as_step, plan->agent);
  if (slurm) {
    if (std::string warning = hear_slurms_stop(slurm->job); !warning.empty())
      plan->agent.notes.push_back(std::move(warning));
    if (plan->agent.console_rank.value_or(0) == 0) slurm->srun = find_local_srun(slurm->job);
  }
  JobHistory heading = heading_of(plan->agent);
  if (const auto node = environment_variable("SLURMD_NODENAME"); job && node)
    heading.addresses = {{.way = NodeAddress::Way::srun, .host = *node, .slurm_job = job->id}};
  return run_node(plan->agent, std::move(heading),
                  {.in_home = true, .only_as_lead = plan->agent.console_rank.has_value()},
                  std::bind_front(plan_epilogue, *plan, slurm));
}

}  // namespace ddprun
