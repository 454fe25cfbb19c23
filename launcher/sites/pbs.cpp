// OpenPBS, PBS Professional and Torque.

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "launcher/options/usage_error.hpp"
#include "launcher/sites/sites.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

bool is_pbs_thread_count(const Surroundings& here) {
  return here.has("PBS_JOBID") && here.has("NCPUS") &&
         here.variable("NCPUS") == here.variable("OMP_NUM_THREADS");
}

// A task's PATH is only /bin:/usr/bin.
std::string pbs_tool_folder(const Surroundings& here) {
  return here.variable("PBS_EXEC").value_or("/opt/pbs") + "/bin";
}

std::optional<Setting> pbs_attribute(const Surroundings& here, const Setting& job,
                                     std::string_view name) {
  std::optional<std::string> answer = here.tool({"qstat", "-f", job.value});
  if (!answer) answer = here.tool({pbs_tool_folder(here) + "/qstat", "-f", job.value});
  // Long lines go on after a tab.
  const std::string text = replaced(answer.value_or(""), "\n\t", "");
  const std::string label = fmt::format(" {} = ", name);
  const std::size_t at = text.find(label);
  if (at == std::string::npos) return std::nullopt;
  const std::size_t first = at + label.size();
  return Setting{text.substr(first, text.find('\n', first) - first), "qstat"};
}

// Only Torque has the variable. PBS's own `nodect` counts chunks, of which a host may have several.
std::optional<Setting> count_pbs_hosts(const Surroundings& here, const Setting& job) {
  if (std::optional<Setting> count = here.setting("PBS_NUM_NODES")) return count;
  const std::optional<Setting> chunks = pbs_attribute(here, job, "exec_host");
  if (!chunks) return std::nullopt;
  std::set<std::string> hosts;
  for (const std::string& chunk : split(chunks->value, '+'))
    hosts.insert(chunk.substr(0, chunk.find_first_of("/:")));
  return Setting{std::to_string(hosts.size()), chunks->source};
}

// pbsdsh counts the lines of the node file, which has one for each MPI rank.
Allocation pbs_allocation(const Surroundings& here, const Setting& job, const Setting& file) {
  if (!here.file(file)) return without_host_file(here, file, count_pbs_hosts(here, job));
  Allocation allocation{
      .source = file.source,
      .id = file.value,
      .tool_folders = {pbs_tool_folder(here)},
      .key_goes_by = KeyRoute::home,
      .advice =
          "every node needs this ddprun at the same path, and your home; the job's error "
          "file may say more",
      .own_variables = {"PBS_NODENUM", "PBS_VNODENUM", "PBS_TASKNUM", "PBS_MOMPORT", "NCPUS"}};
  if (is_pbs_thread_count(here)) allocation.own_variables.emplace_back("OMP_NUM_THREADS");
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
  // As in "gpu01/0*8+gpu02/0*8".
  const std::optional<Setting> hosts = pbs_attribute(here, job, "exec_host");
  if (!hosts) {
    throw UsageError(fmt::format(
        "qstat does not name the first node of PBS job {}; run ddprun once in the job's script, "
        "without pbsdsh or mpiexec, or give --rdzv-endpoint",
        job.value));
  }
  return {hosts->value.substr(0, hosts->value.find_first_of("/:+")), hosts->source};
}

}  // namespace

// PBS sets both variables to `ompthreads`, which is the job's CPUs unless the user has chosen it.
bool is_pbs_count_for_node(const Surroundings& here) {
  const int threads = parse_number<int>(here.variable("NCPUS").value_or("")).value_or(0);
  return is_pbs_thread_count(here) && threads > here.cores * 3 / 4;
}

std::optional<Site> find_pbs(const Surroundings& here) {
  const std::optional<Setting> job = here.setting("PBS_JOBID");
  if (!job || !here.has("PBS_ENVIRONMENT")) return std::nullopt;
  // SIGKILL follows SIGTERM after the queue's kill_delay, which is 10 s unless it is set.
  Site site{.shutdown_timeout = Setting{"7", "PBS"},
            .is_batch_job = true,
            .sets_nodes_threads = is_pbs_count_for_node(here)};
  const std::optional<Setting> file = here.setting("PBS_NODEFILE");
  if (file && here.variable("PBS_TASKNUM").value_or("1") == "1" && !here.is_under_mpirun()) {
    site.name = {"PBS, in the script of job " + job->value, job->source};
    site.allocation = std::bind_front(pbs_allocation, here, *job, *file);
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
