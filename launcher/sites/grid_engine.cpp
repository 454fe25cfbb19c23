// Grid Engine and its descendants.

#include <csignal>
#include <filesystem>

#include "launcher/options/usage_error.hpp"
#include "launcher/sites/sites.hpp"

namespace ddprun {
namespace {

Allocation grid_engine_allocation(const Surroundings& here, const Setting& file) {
  if (!here.file(file)) return without_host_file(here, file, here.setting("NHOSTS"));
  Allocation allocation{
      .source = file.source,
      .id = file.value,
      .tool_folders = {here.variable("SGE_BINARY_PATH").value_or("/usr/bin")},
      .advice =
          "the parallel environment needs control_slaves TRUE, and every node needs this "
          "ddprun at the same path",
      .busy_text = "didn't accept task",
      .own_variables = {"SGE_JOB_SPOOL_DIR", "SGE_BINDING", "SGE_HGR_*", "QRSH_*", "QUEUE", "TMP"}};
  for (const ListedHost& host : read_listed_hosts(here, file))
    allocation.nodes.push_back({host.name, {"qrsh", "-inherit", "-noshell", host.name}});
  allocation.nodes.front().tool.clear();
  return allocation;
}

// Only the first node has the host file. Any task knows where its qrsh runs, as HOST:PORT.
Setting first_grid_engine_host(const Surroundings& here) {
  if (const std::optional<Setting> file = here.setting("PE_HOSTFILE"); file && here.file(*file))
    return {read_listed_hosts(here, *file).front().name, file->source};
  const std::optional<Setting> caller = here.setting("QRSH_PORT");
  if (!caller) {
    throw UsageError(
        "Grid Engine does not tell this task the job's first node; run ddprun once in the job's "
        "script, without qrsh or mpirun, or give --rdzv-endpoint");
  }
  return {caller->value.substr(0, caller->value.rfind(':')), caller->source};
}

// A job's spool folder is active_jobs/JOB.INDEX, and its tasks have folders inside that.
bool is_grid_engine_task(const Surroundings& here) {
  const std::filesystem::path spool = here.variable("SGE_JOB_SPOOL_DIR").value_or("");
  return spool.parent_path().parent_path().filename() == "active_jobs" || here.is_under_mpirun();
}

}  // namespace

std::optional<Site> find_grid_engine(const Surroundings& here) {
  std::optional<Setting> job = here.setting("JOB_ID");
  if (!job || !here.has("SGE_ROOT") || !here.has("SGE_JOB_SPOOL_DIR")) return std::nullopt;
  // The tasks of an array share the job's number.
  if (const std::optional<Setting> index = here.setting("SGE_TASK_ID");
      index && index->value != "undefined")
    job->value += "." + index->value;
  Site site{.name = {"Grid Engine, in the script of job " + job->value, job->source},
            .last_signal = SIGUSR2,
            .is_batch_job = true};
  if (is_grid_engine_task(here)) {
    site.name.value = "Grid Engine, in a task of job " + job->value;
    site.place = [here, job = *job] {
      return SitePlace{.first_host = std::bind_front(first_grid_engine_host, here),
                       .job_id = job,
                       .shares_hosts = true};
    };
  } else if (const std::optional<Setting> file = here.setting("PE_HOSTFILE")) {
    site.allocation = std::bind_front(grid_engine_allocation, here, *file);
  }
  return site;
}

}  // namespace ddprun
