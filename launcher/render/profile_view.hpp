#pragma once

#include <string>
#include <vector>

#include "launcher/render/figures_view.hpp"

namespace ddprun {

// A trace in the JSON format that Perfetto opens. Its process ids are the ranks.
std::string perfetto_trace(const std::vector<inspection::Track>& tracks, const JobFigures& ranks);

// Where the slowest rank's time differs from the others'. `ranks` have the slowest first.
std::string profile_summary(const std::vector<inspection::Track>& tracks, const JobFigures& ranks);

}  // namespace ddprun
