#pragma once

#include <optional>

#include "launcher/sites/site.hpp"

namespace ddprun {

// One for each site. Nothing if this process does not run there.
std::optional<Site> find_kubernetes(const Surroundings& here);

// The innermost site that this process runs in; nothing if that is Slurm, or there is none.
std::optional<Site> find_site(const Surroundings& here);

Surroundings own_surroundings();

}  // namespace ddprun
