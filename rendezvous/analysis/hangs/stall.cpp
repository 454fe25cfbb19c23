#include "rendezvous/analysis/hangs/stall.hpp"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iterator>
#include <set>

#include <fmt/core.h>

#include "rendezvous/analysis/hangs/stacks.hpp"
#include "rendezvous/analysis/hangs/stall_text.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

using Kind = Stall::Kind;

bool is_in_pipeline(const RankState& seen) { return seen.snapshot.position.uses_transfers; }

// Every rank in a cycle is blocked by another, so only a rank that differs from the rest is blamed.
RankStates odd_ones_in(const RankStates& cycle, const WaitGraph& waits,
                       const BlockedOperation& largest) {
  const bool has_transfers = std::ranges::any_of(waits, [&](const BlockedOperation& wait) {
    return wait.transfer != nullptr && std::ranges::count(cycle, wait.waiters.front()) > 0;
  });
  // All earlier stages of a pipeline get past a lost message, so their number says nothing.
  if (!has_transfers && largest.absent.size() < largest.waiters.size()) return largest.absent;
  if (largest.group->of_replays) return largest.absent;
  const RankStates odd = only(cycle, &RankState::broke_routine);
  return odd.size() < cycle.size() ? odd : RankStates();
}

// If most of a group have finished, the odd ones are those that made one more collective.
bool is_extra_call(const BlockedOperation& wait) {
  return wait.transfer == nullptr && wait.entered.size() < wait.absent.size() &&
         std::ranges::all_of(
             wait.absent, [](auto* seen) { return seen->has_exited() || seen->snapshot.has_left; });
}

// Time in a ddprun.phase does not count.
void allow_for_phases(Stall& stall) {
  const auto since = [](const RankState* seen) {
    return seen->snapshot.position.since_phase.value_or(Duration::max());
  };
  // Which of several absent ranks is needed may be unknown, so one rank's phase is enough.
  const bool is_idle = stall.kind == Kind::standstill || stall.kind == Kind::guess;
  if (stall.kind != Kind::absent && !is_idle) return;
  for (const RankState* seen : is_idle ? stall.waiters : stall.culprits)
    stall.waited = std::min(stall.waited, since(seen));
}

// In a server, the other ranks wait in a collective until one rank gets a request.
void allow_for_servers(Stall& stall) {
  const auto only_serves = [](const RankState* seen) {
    return seen->snapshot.position.serves && !seen->snapshot.position.should_move &&
           !seen->is_stopped();
  };
  if (stall.kind != Kind::absent || stall.culprits.empty() ||
      !std::ranges::all_of(stall.culprits, only_serves)) {
    return;
  }
  stall.kind = Kind::guess;
  stall.advice = "that rank has not trained and may be waiting for requests, so this ends no job";
}

// Prefer a rank's error as the explanation: an exception held up by `finally: barrier()`, or one
// that killed a thread.
void point_at_errors(Stall& stall) {
  const auto has_error = [](const RankState& seen) {
    return !seen.snapshot.position.error.empty();
  };
  const RankStates failed =
      only(stall.culprits.empty() ? stall.waiters : stall.culprits, has_error);
  // A rank may well work inside an `except` clause, as when it builds a cache that was missing.
  if (failed.empty() || stall.is_busy()) return;
  if (stall.culprits.empty() && failed.size() < stall.waiters.size()) stall.culprits = failed;
  stall.headline +=
      fmt::format("; rank {} {}", failed.front()->rank(), failed.front()->snapshot.position.error);
  stall.advice = "mend that error, and let it end the process, so that no rank waits for ever";
  stall.may_be_slow = false;
}

class Search {
 public:
  Search(const JobSnapshot& job, WaitGraph waits, Duration threshold)
      : job_(job),
        threshold_(threshold),
        waits_(std::move(waits)),
        waiters_(job.those(&RankState::waits)) {}

  std::optional<Stall> run() const {
    return first_of({&Search::set_up, &Search::mismatch, &Search::absence, &Search::sizes,
                     &Search::missing_key, &Search::deadlock, &Search::transport, &Search::nccl_lag,
                     &Search::calls, &Search::native_wait, &Search::idleness, &Search::standstill});
  }

  // Leaves out the explanations that rest on seeing every rank as it waits.
  std::optional<Stall> run_after_failure() const {
    return first_of({&Search::absence, &Search::sizes, &Search::cycle});
  }

 private:
  using Explanation = std::optional<Stall> (Search::*)() const;

  std::optional<Stall> first_of(std::initializer_list<Explanation> explanations) const {
    for (const Explanation explain : explanations) {
      std::optional<Stall> stall = (this->*explain)();
      if (!stall) continue;
      allow_for_phases(*stall);
      if (threshold_ > 0s) allow_for_servers(*stall);
      point_at_errors(*stall);
      if (stall->waited >= threshold_) return stall;
    }
    return std::nullopt;
  }

  std::string text_of(const BlockedOperation& wait) const { return wait.text(job_.world_size()); }

  std::optional<Stall> set_up() const { return find_set_up_mistake(job_); }

  std::optional<Stall> native_wait() const { return find_native_wait(job_, threshold_); }

  std::optional<Stall> mismatch() const {
    std::optional<Stall> stall = find_mismatch(job_);
    if (!stall) return std::nullopt;
    stall->waited = std::max(longest_wait(only(stall->waiters, &RankState::waits)),
                             longest_wait(only(stall->culprits, &RankState::waits)));
    return stall;
  }

  // A rank that has only just begun to wait elsewhere is the one that kept this group waiting. But
  // a pipeline's stages wait for long while it fills, and it stalls only when the work stands
  // still.
  std::optional<Stall> absence() const {
    for (const BlockedOperation& wait : waits_) {
      RankStates absent = only(wait.absent, [&](const RankState& seen) {
        const Duration still_for = seen.snapshot.still_for;
        if (is_in_pipeline(seen)) return !seen.waits() && still_for >= threshold_;
        return !seen.waits() || still_for < threshold_ / 2;
      });
      if (absent.empty() || longest_wait(wait.waiters) < threshold_) continue;
      if (is_extra_call(wait)) return blame_extra_call(wait, job_.world_size());
      // A GPU may be waiting for another rank in a kernel that ddprun cannot see.
      if (const RankStates on_host = only(absent, std::not_fn(&RankState::waits_for_gpu));
          !on_host.empty())
        absent = on_host;
      Stall stall =
          blame_absent(absent, wait.waiters, text_of(wait), wait.number == 1, wait.transfer);
      if (is_in_pipeline(*absent.front()))
        stall.waited = std::min(stall.waited, longest_wait(absent));
      return stall;
    }
    return std::nullopt;
  }

  // In batches, the two ends that are under way may belong to different steps.
  std::optional<Stall> sizes() const {
    for (const BlockedOperation& wait : waits_) {
      if (wait.counterpart == nullptr) continue;
      const std::string& own = wait.transfer->size;
      const std::string& other = wait.counterpart->size;
      const bool is_one_message = (wait.is_sure() && !wait.counterpart->is_in_batch) ||
                                  only(wait.entered, &RankState::broke_routine).size() == 1;
      if (own != other && !own.empty() && !other.empty() && is_one_message)
        return blame_sizes(wait);
    }
    return std::nullopt;
  }

  static const BlockedOperation& largest_of(const WaitGraph& waits) {
    return *std::ranges::max_element(waits, {}, [](const BlockedOperation& wait) {
      return std::tuple(wait.waiters.size(), wait.group->of_replays, wait.is_sure());
    });
  }

  std::optional<Stall> cycle() const {
    WaitGraph waits = unexplained(waits_);
    const RankStates ranks = cycle_in(waits);
    const auto is_complete = [&](const RankState* seen) { return misses_nobody(*seen, waits_); };
    const auto stands_alone = [&](const BlockedOperation& wait) {
      return wait.absent.empty() && std::ranges::all_of(wait.entered, is_complete);
    };
    // A batch that is only partly done can make ranks behind a broken link look like a cycle.
    if (ranks.empty() || std::ranges::any_of(waits_, stands_alone)) return std::nullopt;
    RankStates culprits = odd_ones_in(ranks, waits, largest_of(waits));
    // A rank whose host is not blocked on its operation could break the cycle by continuing.
    const RankStates free =
        only(ranks, [](const RankState& seen) { return seen.snapshot.position.is_host_free; });
    const bool is_absence = !free.empty() && free.size() < ranks.size();
    if (is_absence) culprits = free;

    const RankStates& shown = culprits.empty() ? ranks : culprits;
    const auto is_shown = [&](const RankState& seen) {
      return std::ranges::count(shown, &seen) > 0;
    };
    for (BlockedOperation& wait : waits) wait.absent = only(wait.absent, is_shown);
    std::erase_if(waits, [](const BlockedOperation& wait) { return wait.absent.empty(); });
    const BlockedOperation& wait = largest_of(waits);
    Stall stall = is_absence
                      ? blame_absent(wait.absent, wait.waiters, text_of(wait), false, wait.transfer)
                      : blame_cycle(wait, culprits, waiters_, job_.world_size());
    stall.waited = shortest_wait(ranks);
    return stall;
  }

  // Where the peer of a send or a receive is unknown, so is the rest of the cycle.
  std::optional<Stall> deadlock() const {
    if (std::optional<Stall> stall = cycle()) return stall;
    const WaitGraph waits = unexplained(waits_);
    if (waits.empty() ||
        std::ranges::any_of(waits_, [](auto& wait) { return wait.absent.empty(); }))
      return std::nullopt;
    if (const std::optional<Stall> further = calls(); further && !further->culprits.empty())
      return further;
    const BlockedOperation& wait = largest_of(waits);
    const bool is_minority = wait.absent.size() < wait.waiters.size();
    Stall stall =
        blame_cycle(wait, is_minority ? wait.absent : RankStates(), waiters_, job_.world_size());
    stall.waited = std::min(stall.waited, shortest_wait(wait.absent));
    return stall;
  }

  std::optional<Stall> transport() const {
    // A cycle that has closed too recently to count is still the better explanation.
    if (cycle()) return std::nullopt;
    const RankStates held_up = held_up_by_free_ranks(waits_);
    for (const BlockedOperation& wait : waits_) {
      if (!wait.absent.empty()) continue;
      // A batch or a graph may be past this part, and wait in another.
      const bool is_transfer = wait.transfer != nullptr;
      const auto is_held_up = [&](auto* seen) { return std::ranges::binary_search(held_up, seen); };
      if ((is_transfer || wait.group->of_replays) && std::ranges::any_of(wait.entered, is_held_up))
        continue;
      const bool is_first = wait.number == 1 && !wait.group->of_replays;
      Stall stall = blame_transport(
          wait.entered, is_transfer ? "a send and its receive" : text_of(wait), is_first);
      // A rank that has finished the collective may have moved on, so only the waiters are timed.
      if (!is_transfer) stall.waited = shortest_wait(wait.waiters);
      if (wait.group->is_first_replay && stall.culprits.empty()) {
        stall.kind = Kind::guess;
        stall.advice = "ddprun cannot see into a graph, so this first replay may only be long";
      }
      if (stall.waited >= threshold_) return stall;
    }
    return std::nullopt;
  }

  const RankState* process(const NcclLag::Process& wanted) const {
    const RankStates alike =
        job_.those([&](const RankState& seen) { return seen.snapshot.pid == wanted.pid; });
    const RankStates there = only(alike, [&](const RankState& seen) {
      return seen.node->snapshots &&
             std::ranges::count(seen.node->snapshots->addresses, wanted.address) > 0;
    });
    if (!there.empty()) return there.front();
    return alike.size() == 1 ? alike.front() : nullptr;
  }

  std::optional<Stall> nccl_lag() const {
    for (const NodeEvidence& node : job_.nodes()) {
      if (!node.snapshots) continue;
      for (const NcclLag& lag : node.snapshots->lags) {
        // NCCL also reports a rank as missing when it has simply finished.
        Stall stall = describe_lag(lag);
        if (!only(stall.culprits, std::not_fn(&RankState::has_exited)).empty()) return stall;
      }
    }
    return std::nullopt;
  }

  Stall describe_lag(const NcclLag& lag) const {
    Stall stall{.kind = lag.is_mismatch ? Kind::mismatch : Kind::absent, .waited = lag.still_for};
    for (const NcclLag::Process& odd : lag.odd_ones) {
      const RankState* const seen = process(odd);
      if (seen != nullptr && std::ranges::count(stall.culprits, seen) == 0)
        stall.culprits.push_back(seen);
    }
    stall.waiters = job_.those([&](const RankState& seen) {
      return lag.size == job_.world_size() && std::ranges::count(stall.culprits, &seen) == 0;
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

  RankStates still_and_free() const {
    return job_.those([&](const RankState& seen) {
      return !seen.waits() && (!seen.has_groups() || seen.snapshot.still_for >= threshold_ / 2);
    });
  }

  // Any rank that does not wait itself could have set the key.
  std::optional<Stall> missing_key() const {
    const RankStates in_store =
        only(waiters_, [](auto& seen) { return seen.store_key.has_value(); });
    if (in_store.empty()) return std::nullopt;
    const RankStates waiters =
        only(in_store, [&](auto& seen) { return seen.store_key == in_store.front()->store_key; });
    RankStates free = job_.those(std::not_fn(&RankState::waits));
    if (const RankStates alive = only(free, std::not_fn(&RankState::has_exited)); !alive.empty())
      free = alive;
    Stall stall = blame_missing_key(free, waiters, waiters_);
    // Ranks that make progress may be serving the waiters, one key after another.
    for (const RankState* seen : waiters)
      stall.waited = std::min(stall.waited, seen->snapshot.idle_for);
    if (!free.empty()) stall.waited = std::min(stall.waited, shortest_wait(free));
    return stall;
  }

  // Initialisation, sends and receives have no numbers to compare.
  std::optional<Stall> calls() const {
    const RankStates callers = only(waiters_, [](const RankState& seen) {
      return !seen.snapshot.position.call.empty() &&
             seen.snapshot.position.native_call == NativeCall::none &&
             std::ranges::none_of(seen.snapshot.position.groups, [&](const GroupProgress& group) {
               return (!group.is_guess && group.unfinished != 0) || !group.transfers.empty();
             });
    });
    if (callers.empty()) return std::nullopt;
    const Position& first = callers.front()->snapshot.position;
    RankStates absent = still_and_free();
    if (const RankStates stopped = only(absent, &RankState::is_stopped); !stopped.empty())
      absent = stopped;
    if (const RankStates late = only(absent, std::not_fn(&RankState::has_groups)); !late.empty())
      absent = late;
    const bool is_first =
        std::ranges::all_of(first.groups, [](auto& each) { return each.entered <= 1; });
    if (!absent.empty()) return blame_absent(absent, callers, first.call, is_first);
    if (std::ssize(callers) < job_.world_size()) return std::nullopt;

    const RankStates others = only(
        callers, [&](const RankState& seen) { return seen.snapshot.position.call != first.call; });
    const bool is_transfer =
        contains(first.call, "recv") || contains(first.call, "send") || first.call == "wait";
    if (others.empty() && !is_transfer) return blame_transport(callers, first.call, is_first);
    const bool are_alike = others.empty() && first.call != "wait";
    return Stall{.kind = Kind::mismatch,
                 .waiters = callers,
                 .waited = shortest_wait(callers),
                 .headline = are_alike ? "every rank waits for another in " + first.call
                                       : "every rank waits for another",
                 .advice =
                     "make each send meet a receive, and each call its match: of two ranks, one "
                     "must receive first"};
  }

  // No rank advances or works. That can be normal for a server, or a program that has not begun.
  std::optional<Stall> standstill() const {
    const RankStates alive = job_.those(std::not_fn(&RankState::has_exited));
    const auto is_unknown = [](const RankState& seen) {
      return !seen.snapshot.has_answered || seen.waits_for_gpu();
    };
    if (alive.empty() || !only(alive, is_unknown).empty()) return std::nullopt;
    const bool is_certain = std::ranges::all_of(alive, [](const RankState* seen) {
      const RankSnapshot& snapshot = seen->snapshot;
      const bool waits_for_storage =
          snapshot.activity == Activity::blocked_on_io && !snapshot.waits_for_process;
      return snapshot.position.should_move ||
             ((snapshot.has_left || waits_for_storage) && !snapshot.position.serves);
    });
    const bool may_mean_to = std::ranges::any_of(alive, [](const RankState* seen) {
      return seen->snapshot.position.serves || seen->snapshot.activity == Activity::sleeping;
    });
    if (!is_certain && may_mean_to) return std::nullopt;
    return blame_standstill(alive, is_certain, job_.world_size());
  }

  // For programs whose collectives cannot be seen. If all ranks behave alike, even idly, that may
  // be intended.
  std::optional<Stall> idleness() const {
    if (!job_.groups().empty() || !waiters_.empty()) return std::nullopt;
    const RankStates alive = job_.those(std::not_fn(&RankState::has_exited));
    const RankStates stopped = only(alive, &RankState::is_stopped);
    if (!stopped.empty() && stopped.size() < alive.size()) {
      return Stall{.culprits = stopped,
                   .waiters = only(alive, std::not_fn(&RankState::is_stopped)),
                   .waited = longest_wait(stopped),
                   .headline = place_of(stopped) + for_count(stopped, " is", " are") + " stopped",
                   .advice = advice_for(*stopped.front())};
    }
    const auto is_waiting = [](const RankState& seen) {
      return seen.snapshot.activity == Activity::waiting;
    };
    if (const std::optional<Stall> all = standstill(); all && all->is_certain()) return all;
    const RankStates odd = only(alive, std::not_fn(is_waiting));
    const RankStates waiting = only(alive, is_waiting);
    if (odd.empty() || waiting.empty() ||
        !std::ranges::all_of(alive, [](const RankState* seen) { return seen->snapshot.is_idle; })) {
      return std::nullopt;
    }
    return Stall{.kind = Kind::guess,
                 .culprits = odd,
                 .waiters = waiting,
                 .waited = shortest_wait(alive),
                 .headline = fmt::format("no rank computes or prints, and {} may be waiting for {}",
                                         rank_list(ranks_of(waiting)), place_of(odd)),
                 .advice = "ddprun cannot see this program's collectives, so it is only a guess"};
  }

  const JobSnapshot& job_;
  Duration threshold_;
  std::vector<BlockedOperation> waits_;
  RankStates waiters_;
};

}  // namespace

bool Stall::is_busy() const {
  if (may_be_healthy) return true;
  return may_be_slow && std::ranges::all_of(culprits, [](const RankState* seen) {
           const Position& position = seen->snapshot.position;
           return seen->snapshot.is_working && position.phase.empty();
         });
}

Cause Stall::cause() const {
  constexpr std::size_t most_stacks = 4;
  RankStates concerned = culprits;
  const std::set<const RankState*> guilty(culprits.begin(), culprits.end());
  std::ranges::copy_if(waiters, std::back_inserter(concerned),
                       [&](const RankState* seen) { return !guilty.contains(seen); });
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
    cause.is_hardware = culprits.front()->has_gpu_fault();
    cause.is_on_one_node = std::ranges::count(culprits, culprits.front()->node, &RankState::node) ==
                           std::ssize(culprits);
  }
  return cause;
}

std::optional<Stall> find_stall(const JobSnapshot& job, Duration threshold) {
  return Search(job, build_wait_graph(job), threshold).run();
}

std::optional<Stall> find_holdup(const JobSnapshot& job) {
  const WaitGraph all = build_wait_graph(job);
  // A rank whose own GPU hangs can be the first to time out.
  RankStates starts = job.those(&RankState::gave_up);
  for (const BlockedOperation& wait : all) {
    const auto is_own_fault = [](const RankState& seen) { return seen.gave_up && !seen.waits(); };
    if (!only(wait.absent, is_own_fault).empty()) starts.push_back(wait.waiters.front());
  }
  return Search(job, downstream_of(starts, all), {}).run_after_failure();
}

}  // namespace ddprun
