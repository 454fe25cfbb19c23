#include "launcher/render/figures_view.hpp"

#include <algorithm>
#include <chrono>
#include <optional>
#include <tuple>

#include <fmt/core.h>

#include "launcher/render/document.hpp"
#include "launcher/render/table.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {
namespace {

std::string doing_text(const inspection::RankFigures& rank) {
  if (!rank.is_alive) return "has exited";
  return rank.is_in_debugger ? "in the debugger" : rank.doing;
}

std::string percent_text(std::optional<int> percent) {
  return percent ? fmt::format("{}%", *percent) : "";
}

}  // namespace

std::optional<double> step_rate(const inspection::RankFigures& rank) {
  if (!rank.step_time) return std::nullopt;
  return 1 / std::chrono::duration<double>(std::max<Duration>(*rank.step_time, 1us)).count();
}

void sort_slowest_first(JobFigures& ranks) {
  std::ranges::sort(ranks, {}, [](const inspection::RankFigures& rank) {
    const int working = 100 - rank.waiting_percent.value_or(0);
    return std::tuple(!rank.is_alive, -(rank.step_time.value_or(0s) / 1us) * working, -working,
                      rank.rank);
  });
}

std::string figures_table(const JobFigures& ranks) {
  Rows rows{{"RANK", "NODE", "STEPS/S", "WAITING", "CPU", "MEMORY", "GPU", "GPU MEMORY", "NOW IN"}};
  for (const inspection::RankFigures& rank : ranks) {
    const std::optional<double> rate = step_rate(rank);
    const std::string pace = rate ? fmt::format("{:.{}f}{}", *rate, *rate < 1 ? 3 : 1,
                                                rank.counts_collectives ? "*" : "")
                                  : "";
    rows.push_back({std::to_string(rank.rank), rank.host, pace, percent_text(rank.waiting_percent),
                    rank.is_alive ? percent_text(rank.cpu_percent) : "",
                    rank.is_alive ? size_text(rank.memory) : "", percent_text(rank.gpu_percent),
                    rank.gpu_memory ? size_text(*rank.gpu_memory) : "", doing_text(rank)});
  }
  const bool has_stars = std::ranges::any_of(ranks, &inspection::RankFigures::counts_collectives);
  return aligned(rows) +
         (has_stars ? "* collectives a second, since no optimiser step has been seen\n" : "");
}

std::string figures_json(const JobFigures& ranks, const std::string& job_id) {
  const auto share = [](std::optional<int> percent) {
    return percent ? Document(*percent / 100.0) : Document();
  };
  Document workers = Document::array();
  for (const inspection::RankFigures& rank : ranks) {
    workers.push_back({{"rank", rank.rank},
                       {"host", rank.host},
                       {"alive", rank.is_alive},
                       {"steps_per_second", or_null(step_rate(rank))},
                       {"step_is_collective", rank.counts_collectives},
                       {"waiting_share", share(rank.waiting_percent)},
                       {"now_in", or_null(doing_text(rank))},
                       {"cpu_cores", share(rank.cpu_percent)},
                       {"memory_bytes", rank.memory},
                       {"gpu_share", share(rank.gpu_percent)},
                       {"gpu_memory_bytes", or_null(rank.gpu_memory)}});
  }
  return pretty({{"version", 1}, {"job_id", job_id}, {"workers", workers}});
}

}  // namespace ddprun
