#include "rendezvous/stall/stall.hpp"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iterator>
#include <set>

#include <fmt/core.h>

#include "rendezvous/protocol/text.hpp"
#include "rendezvous/stall/stacks.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

using Kind = Stall::Kind;

constexpr std::string_view run_check = "run ddprun check with the same options";

const char* for_count(const SeenRanks& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

Duration longest_wait(const SeenRanks& ranks) {
  Duration longest{};
  for (const SeenRank* seen : ranks) longest = std::max(longest, seen->sighting.still_for);
  return longest;
}

Duration shortest_wait(const SeenRanks& ranks) {
  Duration shortest = longest_wait(ranks);
  for (const SeenRank* seen : ranks) shortest = std::min(shortest, seen->sighting.still_for);
  return shortest;
}

template <class Predicate>
SeenRanks only(SeenRanks ranks, Predicate predicate) {
  std::erase_if(ranks, [&](const SeenRank* seen) { return !predicate(*seen); });
  return ranks;
}

bool is_stopped(const SeenRank& seen) { return seen.sighting.activity == Activity::stopped; }
bool has_exited(const SeenRank& seen) { return seen.sighting.activity == Activity::exited; }
bool is_free(const SeenRank& seen) { return !seen.waits(); }
bool has_gpu_fault(const SeenRank& seen) { return !seen.sighting.gpu_fault.empty(); }

std::string advice_for(const SeenRank& absent) {
  if (has_gpu_fault(absent)) return "its GPU has reported a fault; try another node";
  switch (absent.sighting.activity) {
    case Activity::stopped:
      return fmt::format("let it go on with kill -CONT {} on {}, or leave its debugger",
                         absent.sighting.pid, absent.node->host);
    case Activity::exited:
      return "every rank must take part in every collective: look for an early return, or for "
             "ranks with unequal numbers of batches";
    case Activity::blocked_on_io: return "look at the file or file system that it is waiting for";
    default: return "if it is meant to take this long, raise --stall-warn or --stall-timeout";
  }
}

Stall blame_absent(SeenRanks absent, SeenRanks waiters, const std::string& collective,
                   bool is_first) {
  const SeenRank& first = *absent.front();
  const bool are_initialising = waiters.front()->sighting.position.is_initialising;
  // A rank without groups may also have destroyed them, or be unable to say.
  const bool never_began = only(absent, std::mem_fn(&SeenRank::has_groups)).empty() &&
                           first.sighting.activity != Activity::unknown &&
                           (are_initialising || (is_first && first.sighting.has_answered));
  const std::string who_waits =
      rank_list(ranks_of(waiters)) + for_count(waiters, " waits", " wait");
  const char* const has = for_count(absent, "has", "have");
  std::string predicate = fmt::format("{} not entered {}, in which {}", has, collective, who_waits);
  if (is_stopped(first) || has_exited(first)) {
    predicate = fmt::format("{} {}, while {} in {}",
                            is_stopped(first) ? for_count(absent, "is", "are") : has,
                            is_stopped(first) ? "stopped" : "exited", who_waits, collective);
  } else if (never_began) {
    predicate =
        fmt::format("{} not reached initialisation, while {} in {}", has, who_waits, collective);
  }
  return {.culprits = absent,
          .waiters = waiters,
          .waited = longest_wait(waiters),
          .headline = place_of(absent) + " " + predicate,
          .advice = advice_for(first)};
}

Stall blame_transport(SeenRanks entered, const std::string& collective, bool is_first) {
  Stall stall{.kind = Kind::transport,
              .culprits = only(entered, has_gpu_fault),
              .waited = shortest_wait(entered),
              .headline = fmt::format("{} {} entered {}, and it does not finish",
                                      rank_list(ranks_of(entered)),
                                      for_count(entered, "has", "have all"), collective),
              .advice = fmt::format("{}; {}",
                                    is_first ? "these ranks have never been able to communicate"
                                             : "the network or a GPU may have failed",
                                    run_check)};
  if (!stall.culprits.empty()) {
    stall.headline += fmt::format("; {} {} a faulty GPU", place_of(stall.culprits),
                                  for_count(stall.culprits, "has", "have"));
    stall.advice = advice_for(*stall.culprits.front());
  }
  stall.waiters = only(std::move(entered), std::not_fn(has_gpu_fault));
  return stall;
}

// The oldest collective that a group's ranks wait in.
struct Jam {
  const GroupProgress* group = nullptr;
  std::int64_t number = 0;
  SeenRanks entered;
  SeenRanks waiters;
  SeenRanks absent;
};

// Members that gave no account of the group can only be among the ranks that gave none at all.
SeenRanks unheard_members(const Scene& scene, int count) {
  SeenRanks unheard = scene.those([](const SeenRank& seen) { return !seen.has_groups(); });
  if (std::ssize(unheard) <= count) return unheard;
  SeenRanks stopped = only(unheard, is_stopped);
  const SeenRanks alive = only(unheard, std::not_fn(has_exited));
  if (!stopped.empty()) return stopped;
  return alive.empty() ? unheard : alive;
}

std::optional<Jam> find_jam(const Scene& scene, const GroupMembers& members) {
  Jam jam;
  for (const auto& [seen, progress] : members) {
    if (!seen->waits_in(*progress)) continue;
    // Without a record of completions, only those who are furthest ahead can be waiting.
    const bool is_better =
        progress->is_guess ? progress->unfinished > jam.number : progress->unfinished < jam.number;
    if (jam.group == nullptr || is_better) jam = {progress, progress->unfinished};
  }
  if (jam.group == nullptr) return std::nullopt;
  for (const auto& [seen, progress] : members) {
    const bool has_entered = progress->entered >= jam.number && !has_exited(*seen);
    (has_entered ? jam.entered : jam.absent).push_back(seen);
    if (has_entered && seen->waits_in(*progress)) jam.waiters.push_back(seen);
  }
  if (const int missing = jam.group->size - static_cast<int>(members.size()); missing > 0) {
    for (const SeenRank* seen : unheard_members(scene, missing)) jam.absent.push_back(seen);
  }
  return jam;
}

class Search {
 public:
  Search(const Scene& scene, Duration threshold) : scene_(scene), threshold_(threshold) {
    for (const GroupMembers& members : scene.groups()) {
      if (std::optional<Jam> jam = find_jam(scene, members)) jams_.push_back(std::move(*jam));
    }
    std::erase_if(jams_, [](const Jam& jam) { return jam.group->is_guess && jam.absent.empty(); });
    waiters_ = scene.those(std::mem_fn(&SeenRank::waits));
  }

  std::optional<Stall> run() const {
    for (const auto explain :
         {&Search::mismatch, &Search::absence, &Search::deadlock, &Search::transport,
          &Search::nccl_lag, &Search::calls, &Search::idleness}) {
      std::optional<Stall> stall = (this->*explain)();
      if (stall && stall->waited >= threshold_) return stall;
    }
    return std::nullopt;
  }

 private:
  std::string text_of(const Jam& jam) const {
    return collective_text(*jam.group, jam.number, scene_.world_size());
  }

  std::optional<Stall> mismatch() const {
    std::optional<Stall> stall = find_mismatch(scene_);
    if (!stall) return std::nullopt;
    const auto waits = std::mem_fn(&SeenRank::waits);
    stall->waited = std::max(longest_wait(only(stall->waiters, waits)),
                             longest_wait(only(stall->culprits, waits)));
    return stall;
  }

  // A rank that has only just begun to wait elsewhere is the one that kept this group waiting.
  std::optional<Stall> absence() const {
    for (const Jam& jam : jams_) {
      const Duration waited = longest_wait(jam.waiters);
      const SeenRanks absent = only(jam.absent, [&](const SeenRank& seen) {
        return is_free(seen) || seen.sighting.still_for < threshold_ / 2;
      });
      if (!absent.empty() && waited >= threshold_)
        return blame_absent(absent, jam.waiters, text_of(jam), jam.number == 1);
    }
    return std::nullopt;
  }

  // Every absent rank waits somewhere else. If that is in a collective that all have entered, or
  // for a rank that is free, the trouble lies there.
  std::optional<Stall> deadlock() const {
    if (jams_.empty() || transport()) return std::nullopt;
    const auto jam = std::ranges::max_element(jams_, {}, [](const Jam& each) {
      return std::pair(!each.absent.empty(), each.waiters.size());
    });
    if (jam->absent.empty()) return std::nullopt;
    const SeenRank& odd = *jam->absent.front();
    if (const std::optional<Stall> further = calls(); further && !further->culprits.empty())
      return further;
    const bool is_minority = jam->absent.size() < jam->waiters.size();
    return Stall{.kind = Kind::mismatch,
                 .culprits = is_minority ? jam->absent : SeenRanks(),
                 .waiters = waiters_,
                 .waited = longest_wait(jam->waiters),
                 .headline = fmt::format("the ranks wait for each other: {} {} {}, but {} {} in {}",
                                         place_of(jam->absent), for_count(jam->absent, "is", "are"),
                                         odd.doing(), rank_list(ranks_of(jam->waiters)),
                                         for_count(jam->waiters, "waits", "wait"), text_of(*jam)),
                 .advice = "make every rank use its groups, sends and receives in the same order"};
  }

  std::optional<Stall> transport() const {
    for (const Jam& jam : jams_) {
      if (!jam.absent.empty()) continue;
      Stall stall = blame_transport(jam.entered, text_of(jam), jam.number == 1);
      // One that has finished it may have gone on.
      stall.waited = shortest_wait(jam.waiters);
      if (stall.waited >= threshold_) return stall;
    }
    return std::nullopt;
  }

  const SeenRank* process(const NcclLag::Process& wanted) const {
    const SeenRanks alike =
        scene_.those([&](const SeenRank& seen) { return seen.sighting.pid == wanted.pid; });
    const SeenRanks there = only(alike, [&](const SeenRank& seen) {
      return seen.node->sightings &&
             std::ranges::count(seen.node->sightings->addresses, wanted.address) > 0;
    });
    if (!there.empty()) return there.front();
    return alike.size() == 1 ? alike.front() : nullptr;
  }

  std::optional<Stall> nccl_lag() const {
    for (const NodeFile& node : scene_.nodes()) {
      if (!node.sightings) continue;
      for (const NcclLag& lag : node.sightings->lags) {
        // NCCL also misses a rank that has simply finished.
        Stall stall = describe_lag(lag);
        if (!only(stall.culprits, std::not_fn(has_exited)).empty()) return stall;
      }
    }
    return std::nullopt;
  }

  Stall describe_lag(const NcclLag& lag) const {
    Stall stall{.kind = lag.is_mismatch ? Kind::mismatch : Kind::absent, .waited = lag.still_for};
    for (const NcclLag::Process& odd : lag.odd_ones) {
      const SeenRank* const seen = process(odd);
      if (seen != nullptr && std::ranges::count(stall.culprits, seen) == 0)
        stall.culprits.push_back(seen);
    }
    stall.waiters = scene_.those([&](const SeenRank& seen) {
      return lag.size == scene_.world_size() && std::ranges::count(stall.culprits, &seen) == 0;
    });
    if (stall.culprits.empty()) return stall;
    const NcclLag::Process& odd = lag.odd_ones.front();
    const std::string who = place_of(stall.culprits);
    stall.headline = odd.launched.empty()
                         ? who + " did not answer NCCL"
                         : fmt::format("by NCCL's count, {} launched {}, but other ranks {}", who,
                                       odd.launched, lag.launched);
    stall.advice = lag.is_mismatch ? "make every rank call the same collectives in one order"
                                   : advice_for(*stall.culprits.front());
    return stall;
  }

  SeenRanks still_and_free() const {
    return scene_.those([&](const SeenRank& seen) {
      return is_free(seen) && (!seen.has_groups() || seen.sighting.still_for >= threshold_ / 2);
    });
  }

  // Initialisation, sends and receives have no numbers to compare.
  std::optional<Stall> calls() const {
    const SeenRanks callers = only(waiters_, [](const SeenRank& seen) {
      return !seen.sighting.position.call.empty() &&
             std::ranges::none_of(seen.sighting.position.groups, [&](const GroupProgress& group) {
               return !group.is_guess && group.unfinished != 0;
             });
    });
    if (callers.empty()) return std::nullopt;
    const Position& first = callers.front()->sighting.position;
    SeenRanks absent = still_and_free();
    if (const SeenRanks stopped = only(absent, is_stopped); !stopped.empty()) absent = stopped;
    if (const SeenRanks late = only(absent, std::not_fn(&SeenRank::has_groups)); !late.empty())
      absent = late;
    const bool is_first =
        std::ranges::all_of(first.groups, [](auto& each) { return each.entered <= 1; });
    if (!absent.empty()) return blame_absent(absent, callers, first.call, is_first);
    if (std::ssize(callers) < scene_.world_size()) return std::nullopt;

    const SeenRanks others = only(
        callers, [&](const SeenRank& seen) { return seen.sighting.position.call != first.call; });
    if (others.empty() && !contains(first.call, "recv"))
      return blame_transport(callers, first.call, is_first);
    return Stall{.kind = Kind::mismatch,
                 .waiters = callers,
                 .waited = shortest_wait(callers),
                 .headline = "every rank waits for another",
                 .advice = fmt::format("see whether their calls match; if they do, {}", run_check)};
  }

  // For programs whose collectives cannot be seen. Ranks that all do the same, even nothing, may
  // mean to.
  std::optional<Stall> idleness() const {
    if (!scene_.groups().empty() || !waiters_.empty()) return std::nullopt;
    const SeenRanks alive = scene_.those(std::not_fn(has_exited));
    const SeenRanks stopped = only(alive, is_stopped);
    if (!stopped.empty() && stopped.size() < alive.size()) {
      return Stall{.culprits = stopped,
                   .waiters = only(alive, std::not_fn(is_stopped)),
                   .waited = longest_wait(stopped),
                   .headline = place_of(stopped) + for_count(stopped, " is", " are") + " stopped",
                   .advice = advice_for(*stopped.front())};
    }
    const auto is_waiting = [](const SeenRank& seen) {
      return seen.sighting.activity == Activity::waiting;
    };
    const SeenRanks odd = only(alive, std::not_fn(is_waiting));
    const SeenRanks waiting = only(alive, is_waiting);
    if (odd.empty() || waiting.empty() ||
        !std::ranges::all_of(alive, [](const SeenRank* seen) { return seen->sighting.is_idle; })) {
      return std::nullopt;
    }
    return Stall{.kind = Kind::idle,
                 .culprits = odd,
                 .waiters = waiting,
                 .waited = shortest_wait(alive),
                 .headline = fmt::format("no rank computes or prints, and {} may be waiting for {}",
                                         rank_list(ranks_of(waiting)), place_of(odd)),
                 .advice = "ddprun cannot see this program's collectives, so it is only a guess"};
  }

  const Scene& scene_;
  Duration threshold_;
  std::vector<Jam> jams_;
  SeenRanks waiters_;
};

}  // namespace

Cause Stall::cause() const {
  constexpr std::size_t most_stacks = 4;
  SeenRanks concerned = culprits;
  const std::set<const SeenRank*> guilty(culprits.begin(), culprits.end());
  std::ranges::copy_if(waiters, std::back_inserter(concerned),
                       [&](const SeenRank* seen) { return !guilty.contains(seen); });
  Cause cause{.kind = kind == Kind::mismatch ? CauseKind::mismatch : CauseKind::stall,
              .exit_code = exit_code::stall,
              .ranks = number_ranges(ranks_of(culprits)),
              .headline = headline,
              .summary = headline,
              .evidence = describe_stacks(concerned, culprits, most_stacks),
              .advice = advice};
  if (!culprits.empty()) {
    cause.rank = culprits.front()->rank();
    cause.node_rank = culprits.front()->node->node_rank;
    cause.host = culprits.front()->node->host;
    cause.is_hardware = has_gpu_fault(*culprits.front());
  }
  return cause;
}

std::optional<Stall> find_stall(const Scene& scene, Duration threshold) {
  return Search(scene, threshold).run();
}

}  // namespace ddprun
