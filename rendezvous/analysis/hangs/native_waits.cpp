#include <algorithm>
#include <functional>
#include <map>
#include <string>

#include <fmt/core.h>

#include "rendezvous/analysis/hangs/stall.hpp"
#include "rendezvous/analysis/hangs/stall_text.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {
namespace {

const std::string& call_of(const RankState* seen) { return seen->snapshot.position.call; }

NativeCall kind_of_call(const RankState* seen) { return seen->snapshot.position.native_call; }

RankStates in_commonest_call(const RankStates& ranks) {
  std::map<std::string, RankStates> by_call;
  for (const RankState* seen : ranks) by_call[call_of(seen)].push_back(seen);
  return std::ranges::max_element(by_call, {}, [](auto& each) { return each.second.size(); })
      ->second;
}

Duration shortest_idleness(const RankStates& ranks) {
  return std::ranges::min(ranks, {}, [](auto* seen) { return seen->snapshot.idle_for; })
      ->snapshot.idle_for;
}

// A healthy loop around one collective, or around a send and its receive, may look the same at
// every glance. Python keeps its variables off the stack, so there two ranks in one collective may
// be at work in a group of their own.
bool may_be_moving(const RankStates& all, const RankStates& most) {
  if (std::ranges::count(all, NativeCall::other, kind_of_call) > 0) return true;
  const bool is_python = most[0]->snapshot.has_answered;
  return kind_of_call(most[0]) == NativeCall::collective &&
         (most.size() == all.size() || (is_python && most.size() > 1));
}

Stall explain_all_waiting(const RankStates& all) {
  const RankStates most = in_commonest_call(all);
  const RankStates odd = only(all, [&](auto& seen) { return call_of(&seen) != call_of(most[0]); });
  const bool can_match = may_be_moving(all, most);
  Stall stall{.kind = can_match ? Stall::Kind::guess : Stall::Kind::mismatch,
              .culprits = odd.size() < most.size() && !can_match ? odd : RankStates(),
              .waiters = all,
              .waited = shortest_idleness(all),
              .headline = "every rank waits in " + call_of(most[0]),
              .advice = can_match ? "ddprun cannot tell such calls apart, so it is only a guess"
                                  : "make every rank call the same collectives in one order, and "
                                    "each receive meet a send"};
  if (!odd.empty()) {
    stall.headline =
        fmt::format("{} {} in {}, but {} in {}", place_of(odd), for_count(odd, "waits", "wait"),
                    call_of(odd[0]), rank_list(ranks_of(most)), call_of(most[0]));
  }
  return stall;
}

}  // namespace

std::optional<Stall> find_native_wait(const JobSnapshot& job, Duration threshold) {
  const auto is_idle = [&](const RankState& seen) {
    return seen.has_exited() || seen.snapshot.idle_for >= threshold / 2;
  };
  const auto is_held = [&](const RankState& seen) {
    return kind_of_call(&seen) != NativeCall::none && is_idle(seen) && !seen.snapshot.has_left;
  };
  const RankStates held = job.those(is_held);
  if (held.empty()) return std::nullopt;
  const RankStates others = job.those(std::not_fn(is_held));
  if (others.empty()) return explain_all_waiting(held);

  // A rank that has ended its program waits in MPI_Finalize or in JAX's last barrier.
  const RankStates free =
      only(others, [](const RankState& seen) { return !seen.waits() || seen.snapshot.has_left; });
  if (free.empty()) return std::nullopt;
  const RankStates idle = only(free, is_idle);
  const RankStates waiters = in_commonest_call(held);
  Stall stall = blame_absent(idle.empty() ? free : idle, waiters, call_of(waiters[0]), false);
  stall.waited = shortest_idleness(waiters);
  const RankStates alive = only(idle, std::not_fn(&RankState::has_exited));
  if (!alive.empty()) stall.waited = std::min(stall.waited, shortest_idleness(alive));
  const bool are_all_idle = std::ranges::all_of(others, [&](auto* seen) { return is_idle(*seen); });
  if (!are_all_idle && !idle.empty()) return std::nullopt;
  // While a rank works or wakes, the waiters may be coming back to the same call again and again.
  const auto is_dormant = [&](const RankState* seen) {
    return seen->snapshot.has_left || seen->snapshot.dormant_for >= stall.waited / 2;
  };
  if (are_all_idle && std::ranges::all_of(alive, is_dormant)) return stall;
  stall.kind = Stall::Kind::guess;
  stall.may_be_healthy = true;
  stall.advice = "that rank is not idle, and ddprun cannot count these calls, so this ends no job";
  return stall;
}

}  // namespace ddprun
