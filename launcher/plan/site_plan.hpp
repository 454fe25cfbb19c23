#pragma once

// These fill in only what the user has left open. They throw UsageError.

#include "launcher/plan/run_plan.hpp"
#include "launcher/sites/site.hpp"

namespace ddprun {

// What holds at the site whoever starts the nodes.
void adopt_site(JobSpec& spec, const Site& site);

// For a ddprun that is one node: the job's size, this node's rank, where they meet, and their key.
void take_sites_place(JobSpec& spec, const Site& site);

}  // namespace ddprun
