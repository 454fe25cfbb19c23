#pragma once

// These fill in only what the user has left open. They throw UsageError.

#include "launcher/plan/run_plan.hpp"
#include "launcher/sites/site.hpp"

namespace ddprun {

// What holds at the site whoever starts the nodes.
void adopt_site(JobSpec& spec, const Site& site);

// For a ddprun that is one node: the job's size, this node's rank, where they meet, and their key.
// Returns NAME=VALUE for the variables that the site has defaults for.
std::vector<std::string> take_sites_place(JobSpec& spec, const Site& site);

// Whether ddprun should start the other nodes of the site's allocation, if it has any.
bool may_start_allocation(const JobSpec& spec, const Site& site);

// Gives the site's advice in place of the general one, if the nodes never found each other.
void advise_on_meeting(const RunPlan& plan, Verdict& verdict);

}  // namespace ddprun
