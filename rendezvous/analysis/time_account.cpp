#include "rendezvous/analysis/time_account.hpp"

#include <algorithm>
#include <utility>
#include <variant>

#include "rendezvous/base/overloaded.hpp"

namespace ddprun {
namespace {

Duration& forgotten_of(TimeAccount& account, TimeUse use) {
  account.forgotten.resize(static_cast<std::size_t>(TimeUse::redone) + 1);
  return account.forgotten[static_cast<std::size_t>(use)];
}

void open_span(TimeAccount& account, TimeUse use, Duration from) {
  std::vector<TimeAccount::Span>& spans = account.spans;
  if (!spans.empty() && spans.back().use == use) return;
  spans.push_back({use, spans.empty() ? from : std::max(from, spans.back().from)});
  while (spans.size() > TimeAccount::most_spans) {
    forgotten_of(account, spans[0].use) += spans[1].from - spans[0].from;
    spans.erase(spans.begin());
  }
}

// The last span is of the attempt that resumes.
void undo_training(TimeAccount& account, Duration since) {
  std::vector<TimeAccount::Span>& spans = account.spans;
  if (spans.empty()) return;
  // A server that has taken over has no spans from before.
  if (since < spans[0].from) forgotten_of(account, TimeUse::redone) += spans[0].from - since;
  for (auto span = spans.begin(); span + 1 != spans.end(); ++span) {
    if (span->use != TimeUse::training || span[1].from <= since) continue;
    if (span->from < since) span = spans.insert(span + 1, {.from = since});
    span->use = TimeUse::redone;
  }
}

// The first step ever shows that the time before it was no training.
void relabel_before_first_step(std::vector<TimeAccount::Span>& spans) {
  TimeUse use = TimeUse::start_up;
  for (TimeAccount::Span& span : spans) {
    if (span.use == TimeUse::recovery) use = TimeUse::recovery;
    if (span.use == TimeUse::training) span.use = use;
  }
}

}  // namespace

void TimeAccount::note(Duration at, const JobEvent& event) {
  const auto take = Overloaded{
      [&](const job_event::AttemptBegan&) {
        open_span(*this, has_seen_steps ? TimeUse::recovery : TimeUse::training, at);
      },
      [&](job_event::FirstStep) {
        if (!std::exchange(has_seen_steps, true)) relabel_before_first_step(spans);
        open_span(*this, TimeUse::training, at);
      },
      [&](const job_event::Stalled& stall) { open_span(*this, TimeUse::stall, at - stall.waited); },
      [&](const job_event::StoodStill& stall) {
        open_span(*this, TimeUse::stall, at - stall.waited);
      },
      [&](const job_event::MovesAgain&) {
        if (spans.size() > 1 && spans.back().use == TimeUse::stall)
          open_span(*this, spans[spans.size() - 2].use, at);
      },
      [&](const job_event::AttemptEnded&) { open_span(*this, TimeUse::recovery, at); },
      [&](const job_event::Resumed& resume) {
        if (resume.age) undo_training(*this, std::max(at - *resume.age, Duration()));
      },
      [](const auto&) {},
  };
  std::visit(take, event);
}

Duration TimeAccount::total(TimeUse use, Duration now) const {
  const auto index = static_cast<std::size_t>(use);
  Duration sum = index < forgotten.size() ? forgotten[index] : Duration();
  for (std::size_t at = 0; at < spans.size(); ++at) {
    const Duration until = at + 1 < spans.size() ? std::min(now, spans[at + 1].from) : now;
    if (spans[at].use == use) sum += std::max(until - spans[at].from, Duration());
  }
  return sum;
}

}  // namespace ddprun
