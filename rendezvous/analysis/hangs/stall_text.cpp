#include "rendezvous/analysis/hangs/stall_text.hpp"

#include <algorithm>
#include <functional>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {
namespace {

std::string who_waits(const RankStates& waiters) {
  return rank_list(ranks_of(waiters)) + for_count(waiters, " waits", " wait");
}

std::optional<std::string> specific_advice(const RankState& absent) {
  if (absent.has_gpu_fault()) {
    return absent.snapshot.gpu_advice.empty() ? "its GPU has reported a fault; try another node"
                                              : absent.snapshot.gpu_advice;
  }
  if (absent.waits_for_gpu() && !absent.is_stopped()) {
    return "a kernel on that GPU hangs, or is very long: CUDA_LAUNCH_BLOCKING=1 (on AMD, "
           "AMD_SERIALIZE_KERNEL=3) shows which. If it is always the same GPU, see dmesg there";
  }
  const bool is_on_its_way_out = absent.snapshot.has_left && !absent.is_stopped();
  switch (is_on_its_way_out ? Activity::exited : absent.snapshot.activity) {
    case Activity::stopped:
      return fmt::format("let it go on with kill -CONT {} on {}, or leave its debugger",
                         absent.snapshot.pid, absent.node->host);
    case Activity::exited:
      return "every rank must take part in every collective: look for an early return, or for "
             "ranks with unequal numbers of batches";
    case Activity::blocked_on_io: return "look at the file or file system that it is waiting for";
    default: return std::nullopt;
  }
}

}  // namespace

const char* for_count(const RankStates& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

std::string advice_for(const RankState& absent) {
  return specific_advice(absent).value_or(
      "if it is meant to take this long, raise --stall-warn or --stall-timeout");
}

Stall blame_absent(RankStates absent, RankStates waiters, const std::string& operation,
                   bool is_first, const Transfer* transfer) {
  const RankState& first = *absent.front();
  const bool are_initialising = waiters.front()->snapshot.position.is_initialising;
  // A rank without groups may also have destroyed them, or be unable to say.
  const bool never_began = only(absent, &RankState::has_groups).empty() &&
                           first.snapshot.activity != Activity::unknown &&
                           (are_initialising || (is_first && first.snapshot.has_answered));
  const std::string has = for_count(absent, "has", "have");
  std::string state;
  if (first.is_stopped()) {
    state = for_count(absent, "is stopped", "are stopped");
  } else if (first.has_exited()) {
    state = has + " exited";
  } else if (first.snapshot.has_left) {
    state = for_count(absent, "has ended its program", "have ended their programs");
  } else if (!first.has_groups() && first.snapshot.position.joined_as && !are_initialising &&
             !first.waits()) {
    state =
        for_count(absent, "has destroyed its process group", "have destroyed their process groups");
  } else if (first.waits_for_gpu()) {
    state = for_count(absent, "has a GPU whose queue does not drain",
                      "have GPUs whose queues do not drain");
  } else if (never_began) {
    state = has + " not reached initialisation";
  } else if (transfer != nullptr) {
    state = has + (transfer->is_send ? " not received" : " not sent");
  }
  const std::string predicate =
      state.empty()
          ? fmt::format("{} not entered {}, in which {}", has, operation, who_waits(waiters))
          : fmt::format("{}, while {} in {}", state, who_waits(waiters), operation);
  return {.culprits = absent,
          .waiters = waiters,
          .waited = longest_wait(waiters),
          .headline = place_of(absent) + " " + predicate,
          .advice = advice_for(first),
          .may_be_slow = !specific_advice(first)};
}

Stall blame_missing_key(const RankStates& free, const RankStates& waiters,
                        const RankStates& all_waiters) {
  const std::string key = fmt::format("the key '{}' in the store, for which {}",
                                      waiters.front()->store_key.value_or(""), who_waits(waiters));
  if (free.empty()) {
    return {.kind = Stall::Kind::mismatch,
            .waiters = all_waiters,
            .waited = shortest_wait(all_waiters),
            .headline = "every rank waits, and none has set " + key,
            .advice = "see that some rank sets that key, spelt alike, before it waits itself"};
  }
  return {.culprits = free,
          .waiters = waiters,
          .waited = longest_wait(waiters),
          .headline =
              fmt::format("{} {} not set {}", place_of(free), for_count(free, "has", "have"), key),
          .advice = free.front()->has_exited() ? "see that some rank sets that key before it ends"
                                               : advice_for(*free.front()),
          .may_be_slow = !specific_advice(*free.front())};
}

Stall blame_transport(RankStates entered, const std::string& operation, bool is_first) {
  Stall stall{.kind = Stall::Kind::transport,
              .culprits = only(entered, &RankState::has_gpu_fault),
              .waited = shortest_wait(entered),
              .headline = fmt::format("{} {} entered {}, and it does not finish",
                                      rank_list(ranks_of(entered)),
                                      for_count(entered, "has", "have all"), operation),
              .advice = fmt::format("{}; {}",
                                    is_first ? "these ranks have never been able to communicate"
                                             : "no rank is absent, and the cause is undetermined",
                                    run_check)};
  // Within one host and without GPUs, there is nothing for `ddprun check` to find.
  const bool has_links = std::ranges::any_of(entered, [&](const RankState* seen) {
    const auto& groups = seen->snapshot.position.groups;
    return seen->node->host != entered.front()->node->host ||
           std::ranges::any_of(groups, &GroupProgress::on_gpu);
  });
  if (!has_links)
    stall.advice =
        "no rank is absent, and the cause is undetermined; compare the arguments of their calls";
  if (!stall.culprits.empty()) {
    stall.headline += fmt::format("; {} {} a faulty GPU", place_of(stall.culprits),
                                  for_count(stall.culprits, "has", "have"));
    stall.advice = advice_for(*stall.culprits.front());
  }
  stall.waiters = only(std::move(entered), std::not_fn(&RankState::has_gpu_fault));
  return stall;
}

Stall blame_cycle(const BlockedOperation& wait, RankStates culprits, RankStates waiters,
                  int world_size) {
  std::string advice = "make every rank use its groups, sends and receives in the same order";
  if (wait.group->of_replays) advice = "make every rank replay the graph equally often";
  if (!wait.is_sure() && culprits.empty())
    advice = fmt::format("see whether their sends and receives match; if they do, {}", run_check);
  return {.kind = Stall::Kind::mismatch,
          .culprits = std::move(culprits),
          .waiters = std::move(waiters),
          .waited = longest_wait(wait.waiters),
          .headline = fmt::format("the ranks wait for each other: {} {} {}, but {} in {}",
                                  place_of(wait.absent), for_count(wait.absent, "is", "are"),
                                  wait.absent.front()->doing(), who_waits(wait.waiters),
                                  wait.text(world_size)),
          .advice = std::move(advice)};
}

Stall blame_standstill(const RankStates& alive, bool is_certain, int world_size) {
  const auto idle_for = [](const RankState* seen) { return seen->snapshot.idle_for; };
  const bool are_alone = world_size == 1 || std::ssize(alive) < world_size;
  return {.kind = is_certain ? Stall::Kind::standstill : Stall::Kind::guess,
          .culprits = are_alone ? alive : RankStates(),
          .waiters = alive,
          .waited = idle_for(std::ranges::min(alive, {}, idle_for)),
          .headline = are_alone ? place_of(alive) + for_count(alive, " neither advances nor works",
                                                              " neither advance nor work")
                                : "no rank advances or works, and none waits for another",
          .advice =
              is_certain
                  ? "see what that stack waits for, such as a stale lock, storage or a thread; if "
                    "the wait is meant, put it inside `with ddprun.phase(NAME):`"
                  : "the program has not trained yet and may mean to wait, so this ends no job"};
}

Stall blame_extra_call(const BlockedOperation& wait, int world_size) {
  return {
      .kind = Stall::Kind::mismatch,
      .culprits = wait.waiters,
      .waiters = wait.waiters,
      .waited = longest_wait(wait.waiters),
      .headline = fmt::format("{} entered {}, which {} finished without", place_of(wait.waiters),
                              wait.text(world_size), rank_list(ranks_of(wait.absent))),
      .advice = extra_call_advice};
}

Stall blame_sizes(const BlockedOperation& wait) {
  const RankStates odd = only(wait.entered, &RankState::broke_routine);
  const auto side = [](const RankState* seen, const Transfer& transfer) {
    return fmt::format("{} {} {}", place_of({seen}), transfer.is_send ? "sends" : "expects",
                       transfer.size);
  };
  return {.kind = Stall::Kind::mismatch,
          .culprits = odd.size() == 1 ? odd : RankStates(),
          .waiters = wait.entered,
          .waited = shortest_wait(wait.entered),
          .headline = fmt::format("a send and its receive disagree: {}, but {}",
                                  side(wait.entered.front(), *wait.transfer),
                                  side(wait.entered.back(), *wait.counterpart)),
          .advice = "give both ends of a transfer the same size and type"};
}

}  // namespace ddprun
