#pragma once

#include <memory>
#include <optional>
#include <string>

#include "agent/accelerators/gpu_health.hpp"
#include "rendezvous/base/time.hpp"

namespace ddprun {

// Runs --health-command in a shell. Returns its objection to this node, if it fails or takes too
// long. It blocks, and kills the command once `is_wanted` has expired.
std::optional<GpuFault> run_site_check(const std::string& command, Duration patience,
                                       const std::weak_ptr<const int>& is_wanted);

}  // namespace ddprun
