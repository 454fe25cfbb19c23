#pragma once

#include <vector>

#include "agent/devices/visible_gpus.hpp"
#include "launcher/daemon/job_store.hpp"

namespace ddprun {

// The first word that makes ddprun the agent of a recorded job.
inline constexpr std::string_view job_word = "--as-job";

// Which job holds each GPU, by the records.
std::vector<service::GpuSlot> gpu_slots(const JobStore& store, const VisibleGpus& gpus);

// Records the job and starts its agent, which then needs nothing of this process. Returns the
// agent's pid. Throws std::runtime_error, with a text that completes "gpu01 ...".
int start_job(const JobStore& store, const VisibleGpus& gpus, const std::string& program,
              service::Start request);

}  // namespace ddprun
