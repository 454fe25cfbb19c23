#pragma once

#include <optional>

#include "launcher/sites/site.hpp"

namespace ddprun {

// One for each site. Nothing if this process does not run there.
std::optional<Site> find_flux(const Surroundings& here);
std::optional<Site> find_grid_engine(const Surroundings& here);
std::optional<Site> find_kubernetes(const Surroundings& here);
std::optional<Site> find_pbs(const Surroundings& here);
std::optional<Site> find_sagemaker(const Surroundings& here);
std::optional<Site> find_skypilot(const Surroundings& here);

// Whether OMP_NUM_THREADS is still what PBS has set it to, and stands for the whole node.
bool is_pbs_count_for_node(const Surroundings& here);

// The innermost site that this process runs in; nothing if that is Slurm, or there is none.
std::optional<Site> find_site(const Surroundings& here);

Surroundings own_surroundings();

}  // namespace ddprun
