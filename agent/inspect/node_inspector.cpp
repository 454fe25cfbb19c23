#include "agent/inspect/node_inspector.hpp"

#include <algorithm>
#include <utility>
#include <variant>
#include <vector>

#include <fmt/core.h>

namespace ddprun {

NodeInspector::NodeInspector(net::EventLoop& loop, std::deque<Worker>& workers,
                             HealthMonitor& health, Breakpoints& breakpoints, Node node,
                             const EmitEvent& emit)
    : loop_(loop),
      workers_(workers),
      breakpoints_(breakpoints),
      node_(std::move(node)),
      emit_(emit),
      meter_(loop, workers, health, node_.nodes, node_.polls, emit) {}

void NodeInspector::answer(const inspection::Ask& ask) {
  if (const auto* const request = std::get_if<inspection::Measure>(&ask.request)) {
    measure(ask, request->window,
            [this, viewer = ask.viewer] { tell(viewer, inspection::Done{}); });
  } else if (const auto* const order = std::get_if<inspection::Profile>(&ask.request)) {
    profile(ask, order->length);
  } else {
    breakpoints_.on_ask(ask);
  }
}

void NodeInspector::measure(const inspection::Ask& ask, Duration window,
                            const net::Callback& then) {
  meter_.measure(std::min<Duration>(window, 10min), [this, ask, then](inspection::Figures figures) {
    std::erase_if(figures.ranks,
                  [&](const auto& each) { return ask.rank.value_or(each.rank) != each.rank; });
    for (inspection::RankFigures& each : figures.ranks) {
      each.host = node_.host;
      each.is_in_debugger = breakpoints_.has(each.rank);
    }
    tell(ask.viewer, std::move(figures));
    then();
  });
}

void NodeInspector::profile(const inspection::Ask& ask, Duration length) {
  // All ranks' slices pass through one connection, whose queue is bounded.
  constexpr std::size_t most_slices = 300'000;
  if (unfinished_ > 0) {
    tell(ask.viewer,
         inspection::Done{fmt::format("on {}, another profile is being taken", node_.host)});
    return;
  }
  profilers_.clear();
  problem_.clear();
  const auto finish_one = [this, viewer = ask.viewer] {
    if (--unfinished_ == 0) tell(viewer, inspection::Done{problem_});
  };
  ++unfinished_;
  measure(ask, length, finish_one);
  for (Worker& worker : workers_) {
    const int rank = worker.facts.rank;
    if (ask.rank.value_or(rank) != rank || !worker.is_alive() || worker.process.pid() == 0)
      continue;
    ++unfinished_;
    const SamplingOrder order{worker.training_pid(), Clock::now(),
                              std::min<Duration>(length, 10min),
                              fmt::format("{}{}.profile", node_.scratch_prefix, rank)};
    profilers_.emplace_back(loop_, worker, order, most_slices / (ask.rank ? 1 : node_.world_size),
                            [this, finish_one, rank, viewer = ask.viewer](
                                std::vector<inspection::Track> tracks, const std::string& problem) {
                              for (inspection::Track& track : tracks)
                                tell(viewer, std::move(track));
                              if (problem_.empty() && !problem.empty())
                                problem_ =
                                    fmt::format("for rank {} on {}, {}", rank, node_.host, problem);
                              finish_one();
                            });
  }
}

void NodeInspector::tell(const inspection::Viewer& viewer, inspection::Answer answer) const {
  emit_(lifecycle::Observed{inspection::Tell{viewer, std::move(answer)}});
}

}  // namespace ddprun
