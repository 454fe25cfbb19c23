#pragma once

#include <optional>
#include <string>

#include "launcher/check/findings.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun::check {

std::string report_table(const Findings& findings);
std::string report_json(const Findings& findings);

// Nothing if all is well.
std::optional<Cause> failure_of(const Findings& findings);

}  // namespace ddprun::check
