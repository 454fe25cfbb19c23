#pragma once

// Starting a job's nodes with its scheduler's tool. These throw UsageError.

#include "launcher/backends/fan_out.hpp"
#include "launcher/sites/site.hpp"
#include "rendezvous/base/unique_fd.hpp"

namespace ddprun {

// Settles --nnodes, and drops the nodes that the job has no use for. False if the allocation is
// this node alone.
bool take_from_allocation(JobSpec& spec, Allocation& allocation);

FanOut plan_allocation(JobSpec& spec, const Allocation& allocation,
                       const Installation& installation);

// Keeps other jobs from starting on the allocation's nodes, until the result is closed.
UniqueFd claim_allocation(const Allocation& allocation);

}  // namespace ddprun
