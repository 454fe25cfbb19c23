#include <iterator>
#include <set>
#include <string>

#include <fmt/core.h>

#include "agent/frameworks/framework.hpp"
#include "agent/frameworks/mpi/layout.hpp"

namespace ddprun {
namespace {

// With these, MPI would join the world of an srun or mpirun that started ddprun, and other
// libraries would take that world's ranks for the worker's.
void remove_outer_launchers_variables(Environment& environment, const std::set<std::string>& kept) {
  for (const std::string prefix :
       {"PMI_", "PMIX_", "OMPI_MCA_orte_", "OMPI_MCA_ess", "OMPI_MCA_pmix", "OMPI_COMM_WORLD_",
        "OMPI_UNIVERSE_SIZE", "MV2_COMM_WORLD_", "I_MPI_PMI", "FLUX_PMI_", "MPI_LOCAL"}) {
    auto variable = environment.lower_bound(prefix);
    while (variable != environment.end() && variable->first.starts_with(prefix)) {
      const std::string& name = variable->first;
      const bool is_setting = name.starts_with("PMIX_MCA_") || name.starts_with("PMIX_INSTALL_") ||
                              name == "PMI_DEBUG" || name == "I_MPI_PMI_VALUE_LENGTH_MAX" ||
                              kept.contains(name);
      variable = is_setting ? std::next(variable) : environment.erase(variable);
    }
  }
}

}  // namespace

// PMI_SIZE and OMPI_COMM_WORLD_SIZE are left out, since Accelerate and DeepSpeed would take them
// for a sign that the job runs on MPI.
void add_mpi_variables(const WorkerContext& worker, Environment& environment) {
  const auto& [config, node, place] = worker;
  if (!config.serves_mpi) return;
  remove_outer_launchers_variables(environment, config.named_variables);
  if (place.mpi_port == 0) return;
  const std::string rank = std::to_string(node.first_rank + place.local_rank);
  const std::string address = fmt::format("127.0.0.1:{}", place.mpi_port);

  // A port, unlike PMI_FD, also reaches a program whose wrapper closes descriptors.
  environment["PMI_PORT"] = address;
  environment["PMI_ID"] = rank;
  // After 5.0, MPICH does not choose by itself between two interfaces.
  environment.try_emplace("MPIR_CVAR_PMI_VERSION", "1");

  environment["PMIX_NAMESPACE"] = mpi::world_name(node);
  environment["PMIX_RANK"] = rank;
  const std::string uri = "ddprun.0;tcp4://" + address;
  for (const char* name : {"PMIX_SERVER_URI21", "PMIX_SERVER_URI3", "PMIX_SERVER_URI41"})
    environment[name] = uri;
  environment["PMIX_GDS_MODULE"] = "hash";
  environment["PMIX_SECURITY_MODE"] = "native";
  // Open MPI 4 otherwise looks for PMIx only under the launchers that it knows.
  environment.try_emplace("OMPI_MCA_schizo", "ompi");
  // Version 5 otherwise gives each error for one rank only, and the others' aborts look wilful.
  environment.try_emplace("OMPI_MCA_opal_base_help_aggregate", "0");
  if (node.shares_machine && node.own_address == "127.0.0.1" &&
      !environment.contains("OMPI_MCA_btl_tcp_if_exclude"))
    environment.try_emplace("OMPI_MCA_btl_tcp_if_include", "lo");  // which it otherwise never uses
  // It names its shared memory by host and local rank, which two nodes on one machine have alike.
  if (node.shares_machine && !place.scratch_directory.empty())
    environment.try_emplace("OMPI_MCA_btl_vader_backing_directory", place.scratch_directory);
}

}  // namespace ddprun
