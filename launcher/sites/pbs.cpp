// OpenPBS, PBS Professional and Torque.

#include <algorithm>

#include <fmt/core.h>

#include "launcher/options/usage_error.hpp"
#include "launcher/sites/sites.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// pbsdsh counts the lines of the node file, which has one for each MPI rank.
Allocation pbs_allocation(const Surroundings& here, const Setting& file) {
  Allocation allocation{
      .source = file.source,
      .tool_folders = {here.variable("PBS_EXEC").value_or("/opt/pbs") + "/bin"},
      .tool_passes_stdin = false,
      .advice =
          "every node needs this ddprun at the same path, and your home; the job's error "
          "file may say more",
      .own_variables = {"PBS_NODENUM", "PBS_VNODENUM", "PBS_TASKNUM", "PBS_MOMPORT", "NCPUS"}};
  if (is_pbs_thread_count(here.variable)) allocation.own_variables.emplace_back("OMP_NUM_THREADS");
  for (const ListedHost& host : read_listed_hosts(here, file)) {
    allocation.nodes.push_back({host.name, {"pbsdsh", "-n", std::to_string(host.entry), "--"}});
  }
  allocation.nodes.front().tool.clear();
  return allocation;
}

// Only the first node is sure to have the node file.
Setting first_pbs_host(const Surroundings& here, const Setting& job) {
  if (const std::optional<Setting> file = here.setting("PBS_NODEFILE"); file && here.file(*file))
    return {read_listed_hosts(here, *file).front().name, file->source};
  // As in "exec_host = gpu01/0*8+gpu02/0*8". Long lines go on after a tab.
  constexpr std::string_view label = " exec_host = ";
  const std::string text = replaced(here.tool({"qstat", "-f", job.value}).value_or(""), "\n\t", "");
  const std::size_t at = text.find(label);
  if (at == std::string::npos) {
    throw UsageError(fmt::format(
        "qstat does not name the first node of PBS job {}; run ddprun once in the job's script, "
        "without pbsdsh or mpiexec, or give --rdzv-endpoint",
        job.value));
  }
  const std::size_t first = at + label.size();
  return {text.substr(first, text.find_first_of("/:+\n", first) - first), "qstat"};
}

}  // namespace

bool is_pbs_thread_count(const ReadVariable& read_variable) {
  return read_variable("PBS_JOBID") && read_variable("NCPUS") &&
         read_variable("NCPUS") == read_variable("OMP_NUM_THREADS");
}

std::optional<Site> find_pbs(const Surroundings& here) {
  const std::optional<Setting> job = here.setting("PBS_JOBID");
  if (!job || !here.has("PBS_ENVIRONMENT")) return std::nullopt;
  // SIGKILL follows SIGTERM after the queue's kill_delay, which is 10 s unless it is set.
  Site site{.shutdown_timeout = Setting{"7", "PBS"},
            .sets_nodes_threads = is_pbs_thread_count(here.variable)};
  const std::optional<Setting> file = here.setting("PBS_NODEFILE");
  if (file && here.variable("PBS_TASKNUM").value_or("1") == "1" && !here.is_under_mpirun()) {
    site.name = {"PBS, in the script of job " + job->value, job->source};
    site.allocation = std::bind_front(pbs_allocation, here, *file);
    return site;
  }
  site.name = {"PBS, in a task of job " + job->value, job->source};
  site.place = [here, job = *job] {
    return SitePlace{.first_host = std::bind_front(first_pbs_host, here, job),
                     .job_id = job,
                     .shares_hosts = true};
  };
  return site;
}

}  // namespace ddprun
