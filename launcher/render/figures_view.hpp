#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rendezvous/protocol/inspection.hpp"

namespace ddprun {

using JobFigures = std::vector<inspection::RankFigures>;

// Steps a second.
std::optional<double> step_rate(const inspection::RankFigures& rank);

// Ranks that train together take their steps together, so the slowest is the one that works for
// longest in a step, and waits least.
void sort_slowest_first(JobFigures& ranks);

// The table of `ddprun top`, with a heading in its first line.
std::string figures_table(const JobFigures& ranks);
std::string figures_json(const JobFigures& ranks, const std::string& job_id);

}  // namespace ddprun
