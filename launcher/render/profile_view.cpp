#include "launcher/render/profile_view.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "launcher/render/document.hpp"
#include "launcher/render/table.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

using Shares = std::map<std::string, double>;  // of a main thread's time, by place

Shares shares_of(const inspection::Track& track) {
  Duration total = 1us;
  for (const inspection::Place& place : track.places) total += place.time;
  Shares shares;
  for (const inspection::Place& place : track.places)
    shares[place.name] = std::chrono::duration<double>(place.time) / total;
  return shares;
}

double median_share(const std::vector<Shares>& ranks, const std::string& place) {
  std::vector<double> values;
  values.reserve(ranks.size());
  for (const Shares& rank : ranks) values.push_back(rank.contains(place) ? rank.at(place) : 0);
  std::ranges::sort(values);
  return values.empty() ? 0 : values[values.size() / 2];
}

}  // namespace

// Written an event at a time, since a large trace would take gigabytes as one document.
std::string perfetto_trace(const std::vector<inspection::Track>& tracks, const JobFigures& ranks) {
  std::string events;
  const auto add = [&](const Document& event) {
    events += (events.empty() ? "" : ",\n") +
              event.dump(-1, ' ', false, Document::error_handler_t::replace);
  };
  for (const inspection::RankFigures& rank : ranks)
    add({{"ph", "M"},
         {"name", "process_name"},
         {"pid", rank.rank},
         {"args", {{"name", fmt::format("rank {} on {}", rank.rank, rank.host)}}}});
  // Perfetto takes a thread whose id is its process's for the main one, so these start above all
  // ranks.
  constexpr int first_thread = 10'000'000;
  for (int thread = first_thread; const inspection::Track& track : tracks) {
    add({{"ph", "M"},
         {"name", "thread_name"},
         {"pid", track.rank},
         {"tid", ++thread},
         {"args", {{"name", track.name}}}});
    for (const inspection::Slice& slice : track.slices) {
      if (slice.function >= std::ssize(track.functions)) continue;
      const inspection::Function& function = track.functions[slice.function];
      add({{"ph", "X"},
           {"name", function.name},
           {"cat", function.is_collective ? "collective" : "sample"},
           {"pid", track.rank},
           {"tid", thread},
           {"ts", slice.from / 1us},
           {"dur", slice.length / 1us}});
    }
  }
  return fmt::format("{{\"displayTimeUnit\": \"ms\", \"traceEvents\": [\n{}\n]}}\n", events);
}

std::string profile_summary(const std::vector<inspection::Track>& tracks, const JobFigures& ranks) {
  constexpr std::size_t most_places = 5;
  constexpr double least_difference = 0.05;
  std::map<int, Shares> by_rank;
  for (const inspection::Track& track : tracks) {
    if (!track.places.empty()) by_rank[track.rank] = shares_of(track);
  }
  const auto slowest =
      std::ranges::find_if(ranks, [&](const auto& each) { return by_rank.contains(each.rank); });
  if (slowest == ranks.end()) return {};
  const Shares own = by_rank.extract(slowest->rank).mapped();
  std::vector<Shares> others;
  others.reserve(by_rank.size());
  for (auto& [rank, shares] : by_rank) others.push_back(std::move(shares));

  std::multimap<double, Row, std::greater<>> places;
  for (const auto& [place, share] : own) {
    const double usual = median_share(others, place);
    Row row{fmt::format("{:.0f}%", 100 * share), fmt::format("{:.0f}%", 100 * usual), place};
    if (others.empty()) row.erase(row.begin() + 1);
    if (share - usual >= least_difference) places.emplace(share - usual, std::move(row));
  }
  const std::string who = fmt::format("rank {} on {}", slowest->rank, printable(slowest->host));
  Rows rows{{fmt::format("RANK {}", slowest->rank), "THE OTHERS", "WHERE"}};
  if (others.empty()) rows.front().erase(rows.front().begin() + 1);
  for (auto& [difference, row] : places) {
    if (rows.size() <= most_places) rows.push_back(std::move(row));
  }
  if (others.empty()) return fmt::format("{} spends its time here:\n{}", who, aligned(rows));
  const std::string title =
      slowest->waiting_percent
          ? fmt::format("{} is the slowest, and waits for {}% of the time", who,
                        *slowest->waiting_percent)
          : fmt::format("no rank's waits could be measured, so {} stands for the slowest", who);
  return title + (places.empty()
                      ? "; it spends its time as the others do\n"
                      : "; it spends more of its time than the others here:\n" + aligned(rows));
}

}  // namespace ddprun
