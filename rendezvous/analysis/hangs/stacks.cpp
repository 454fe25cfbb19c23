#include "rendezvous/analysis/hangs/stacks.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// Scores a frame: the program's own are highest, then library frames that name a stage of the
// work, such as evaluating or saving.
int worth_of(const std::string& frame) {
  constexpr std::array<std::string_view, 8> stages{"eval", "valid",   "save",    "checkpoint",
                                                   "load", "compile", "predict", "backward"};
  if (!contains(frame, "-packages/") && !contains(frame, "/lib/python3") &&
      !contains(frame, "<frozen") && !contains(frame, "/ddprun/python/"))
    return 2;
  const std::string function = frame.substr(frame.rfind(' ') + 1);
  return std::ranges::any_of(stages, [&](auto stage) { return contains(function, stage); }) ? 1 : 0;
}

struct Alike {
  bool are_culprits = false;
  std::string doing;
  RankStates ranks;
};

std::vector<Alike> sort_alike(const RankStates& ranks, const RankStates& culprits) {
  const std::set<const RankState*> guilty(culprits.begin(), culprits.end());
  std::map<std::tuple<bool, std::string, std::vector<std::string>>, RankStates> sorted;
  for (const RankState* seen : ranks) {
    const RankSnapshot& snapshot = seen->snapshot;
    const std::string& news = seen->has_gpu_fault() ? snapshot.gpu_fault : snapshot.gpu_warning;
    const std::string fault = news.empty() ? "" : "; " + news;
    const Position& position = snapshot.position;
    const std::string phase = position.phase.empty()
                                  ? ""
                                  : fmt::format(" in phase \"{}\"{}", position.phase,
                                                position.since_phase ? "" : ", past its timeout");
    const std::string error = position.error.empty() ? "" : ", and " + position.error;
    sorted[{guilty.contains(seen), fmt::format("{}{}{}{}", seen->doing(), phase, error, fault),
            snapshot.position.stack}]
        .push_back(seen);
  }
  std::vector<Alike> all;
  all.reserve(sorted.size());
  for (auto& [key, members] : sorted)
    all.push_back({std::get<0>(key), std::get<1>(key), std::move(members)});
  std::ranges::sort(all, {}, [](const Alike& each) {
    return std::tuple(!each.are_culprits, each.ranks.size(), each.ranks.front()->rank());
  });
  return all;
}

void add_entry(const Alike& alike, bool in_full, std::vector<std::string>& lines) {
  constexpr std::size_t deepest = 9;
  constexpr std::size_t most_details = 16;
  const RankState& first = *alike.ranks.front();
  const std::vector<std::string>& stack = first.snapshot.position.stack;
  std::string who = rank_list(ranks_of(alike.ranks)) + " are";
  if (alike.ranks.size() == 1) {
    const int pid = first.snapshot.pid;
    who = fmt::format("rank {} ({}{}) is", first.rank(), first.node->host,
                      pid == 0 ? "" : fmt::format(", pid {}", pid));
  }
  lines.push_back(fmt::format("{} {}{}", who, alike.doing, stack.empty() ? "" : ":"));
  for (const std::string& frame : in_full ? stack : abridged(stack, deepest))
    lines.push_back("  " + frame);
  const std::vector<std::string>& details = first.snapshot.position.details;
  for (const std::string& line : in_full ? details : abridged(details, most_details))
    lines.push_back("  " + line);
}

}  // namespace

std::vector<std::string> abridged(std::vector<std::string> stack, std::size_t most) {
  if (most < 3) stack.clear();
  if (stack.size() <= most) return stack;
  std::vector<std::size_t> best(stack.size());
  std::iota(best.begin(), best.end(), 0);
  std::ranges::stable_sort(best, std::greater(), [&](std::size_t at) {
    const std::size_t from_inside = stack.size() - 1 - at;
    return std::tuple(from_inside < 2, worth_of(stack[at]),
                      -static_cast<int>(std::min(at, from_inside)));
  });
  best.resize(most - 1);
  std::ranges::sort(best);
  std::vector<std::string> kept;
  bool has_gap = false;
  for (const std::size_t at : best) {
    if (at > kept.size() && !std::exchange(has_gap, true)) kept.emplace_back("...");
    kept.push_back(std::move(stack[at]));
  }
  return kept;
}

std::vector<std::string> describe_stacks(const RankStates& ranks, const RankStates& culprits,
                                         std::size_t most, bool in_full) {
  const std::vector<Alike> all = sort_alike(ranks, culprits);
  std::vector<std::string> lines;
  std::vector<int> left_out;
  for (std::size_t at = 0; at < all.size(); ++at) {
    if (at + 1 < most || at + 1 == all.size()) {
      add_entry(all[at], in_full, lines);
    } else {
      for (const RankState* seen : all[at].ranks) left_out.push_back(seen->rank());
    }
  }
  if (!left_out.empty()) lines.push_back("elsewhere: " + rank_list(left_out));
  return lines;
}

}  // namespace ddprun
