#include "rendezvous/coordinator/phases.hpp"

#include <algorithm>

#include "rendezvous/base/ensure.hpp"
#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::coordinator {

void Job::go(Transition transition) {
  if (!transition) return;
  ensure(!is_in<Ended>(), "a job has one verdict");
  std::visit(Overloaded{
                 [&](StartAttempt) {
                   ensure(!is_in<Attempt>(), "one attempt runs at a time");
                   if (!electorate.clears_attempt()) return;
                   phase.emplace<Attempt>(*this);
                   electorate.note_progress(true);
                 },
                 [&](EndAttempt& ending) {
                   if (auto* const takeover = in<TakingOver>()) {
                     takeover->end(std::move(ending));
                   } else {
                     std::get<Attempt>(phase).end(std::move(ending));
                   }
                   phase.emplace<Recovering>(*this);
                   electorate.note_progress(false);
                 },
                 [&](EndJob& ending) { phase.emplace<Ended>(*this, std::move(ending.verdict)); },
             },
             *transition);
}

void Job::abort(Cause cause) {
  if (auto* const running = in<Attempt>()) {
    running->on_abort(std::move(cause));
  } else if (is_in<Recovering>() || is_in<TakingOver>()) {
    go(end_for(std::move(cause)));
  }
}

void Job::send_status(const Member& member) const {
  std::visit([&](const auto& current) { current.send_status(member); }, phase);
}

bool Job::hears_nobody() const {
  if (!stands_alone || !is_in<Attempt>() || has_failed()) return false;
  return std::ranges::all_of(members, [this](const auto& entry) {
    const Member& node = entry.second;
    return node.gone || !node.link ||
           now - node.last_heard >= 2 * timing::heartbeat(node.join.terms.timeouts.node);
  });
}

}  // namespace ddprun::coordinator
