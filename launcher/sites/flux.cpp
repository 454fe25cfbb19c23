// The script of `flux batch` or `flux alloc`, which has an instance of Flux to itself, and the
// tasks of `flux run`.

#include <csignal>
#include <span>

#include <fmt/core.h>

#include "launcher/options/host_list.hpp"
#include "launcher/options/usage_error.hpp"
#include "launcher/sites/sites.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// Before 0.73, an instance passes a warning only to its jobs.
bool signals_script(const Surroundings& here) {
  const auto version = split(here.tool({"flux", "getattr", "version"}).value_or(""), '.');
  return version.size() < 2 || version[0] != "0" || parse_number<int>(version[1]).value_or(0) >= 73;
}

// Every node is a job of the instance, this one too, so that Flux gives it all of its CPUs and
// GPUs. An instance's host list is in the order of its ranks. When a job is cancelled, Flux at
// once kills those tasks on other nodes whose input it carries, so they are given none.
Allocation flux_allocation(const Surroundings& here) {
  Allocation allocation{
      .source = "the Flux instance",
      .id = here.variable("FLUX_URI").value_or(""),
      .key_goes_by = KeyRoute::variable,
      .advice =
          "every node needs this ddprun at the same path, and no other job of the instance "
          "may be running there; after a warning by --signal, the instance has only its first node",
      .queued_mark = "jobid: ",
      .own_variables = {"FLUX_*"}};
  const std::optional<std::string> owner = here.tool({"flux", "getattr", "security.owner"});
  // The system's instance is the whole cluster, and nobody's allocation.
  if (owner && trim(*owner) != here.user_id) return allocation;
  const auto hosts = owner ? here.tool({"flux", "getattr", "hostlist"}) : std::nullopt;
  if (!hosts) {
    allocation.warning =
        "warning: FLUX_URI is set, but flux is missing or does not answer, so the job has only "
        "this node";
    return allocation;
  }
  for (std::string& host : expand_host_list(trim(*hosts))) {
    const std::string only_there = fmt::format("--requires=rank:{}", allocation.nodes.size());
    allocation.nodes.push_back({std::move(host),
                                {"flux", "run", "--verbose", "--input=/dev/null", "--nodes=1",
                                 "--ntasks=1", "--exclusive", only_there, "--setopt=pmi=off"}});
  }
  if (allocation.nodes.empty()) return allocation;
  // On any signal, even a warning, Flux drops the other nodes and sends their tasks SIGTERM.
  for (Allocation::Node& node : std::span(allocation.nodes).subspan(1)) node.relayed_signals = {};
  if (!signals_script(here)) allocation.nodes.front().relayed_signals = {SIGTERM, SIGUSR1, SIGUSR2};
  return allocation;
}

SitePlace place_in_flux_job(const Surroundings& here, const Setting& job) {
  const Setting tasks = here.need("FLUX_JOB_SIZE", job);
  const Setting nodes = here.need("FLUX_JOB_NNODES", job);
  const auto first_host = [here, tasks, nodes] {
    // Flux shows each task only its own GPUs, so none could stand for the node.
    if (tasks.value != nodes.value) {
      throw UsageError(fmt::format(
          "Flux runs {0} tasks on {1} nodes, but ddprun takes one a node, with all of its GPUs; "
          "write flux run -N{1} ddprun ..., or give --standalone for independent tasks",
          tasks.value, nodes.value));
    }
    const std::optional<std::string> host = here.tool({"flux", "hostlist", "--nth=0", "local"});
    if (!host || trim(*host).empty()) {
      throw UsageError(
          "`flux hostlist` is missing or does not answer, so the job's first node is unknown; give "
          "--rdzv-endpoint");
    }
    return Setting{std::string(trim(*host)), "flux hostlist"};
  };
  return {.rank = here.need("FLUX_TASK_RANK", job),
          .nodes = tasks,
          .first_host = first_host,
          .job_id = job,
          .shares_hosts = true};
}

}  // namespace

std::optional<Site> find_flux(const Surroundings& here) {
  // SIGKILL comes 5 s after a cancellation's SIGTERM, or after the time limit's SIGALRM.
  Site site{.shutdown_timeout = Setting{"3", "Flux"}};
  if (const std::optional<Setting> job = here.setting("FLUX_JOB_ID");
      job && here.has("FLUX_TASK_RANK")) {
    site.name = {"Flux, in a task of job " + job->value, job->source};
    site.is_batch_job = true;
    site.place = std::bind_front(place_in_flux_job, here, *job);
  } else if (here.has("FLUX_URI") && !here.has("FLUX_PROXY_REMOTE")) {
    site.name = {"Flux, in an instance", "FLUX_URI"};
    // The instance takes either signal itself, and hangs up on its script.
    site.last_signal = SIGHUP;
    if (!here.is_under_mpirun()) site.allocation = std::bind_front(flux_allocation, here);
  } else {
    return std::nullopt;
  }
  return site;
}

}  // namespace ddprun
