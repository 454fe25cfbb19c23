#include "agent/inspect/breakpoints.hpp"

#include <algorithm>
#include <utility>
#include <variant>

#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

Breakpoints::Breakpoints(net::EventLoop& loop, std::string host, Duration patience, EmitEvent emit,
                         std::function<void(int rank)> on_pause)
    : loop_(loop),
      host_(std::move(host)),
      patience_(patience),
      emit_(std::move(emit)),
      on_pause_(std::move(on_pause)),
      timer_(loop) {}

void Breakpoints::add(std::unique_ptr<net::Stream> stream, const protocol::Breakpoint& breakpoint) {
  const auto place = std::make_shared<std::list<PausedRank>::iterator>();
  *place =
      paused_.emplace(paused_.end(), loop_, std::move(stream), breakpoint, emit_, [this, place] {
        const PausedRank& over = **place;
        if (over.is_announced && !over.has_given_up) tell(over, State::resumed, false);
        paused_.erase(*place);
      });
  if (nobody_comes_) {
    paused_.back().give_up();
  } else if (!breakpoint.is_post_mortem) {
    announce(paused_.back());
  }
}

void Breakpoints::announce(PausedRank& paused) {
  paused.is_announced = true;
  paused.unattended_since = Clock::now();
  tell(paused, State::waiting, false);
  if (!timer_.is_set()) tend();
}

void Breakpoints::tell(const PausedRank& paused, State state, bool is_reminder) {
  const protocol::Breakpoint& at = paused.breakpoint();
  emit_(lifecycle::Observed{protocol::Notice{
      job_event::Debugging{state, at.rank, host_, printable(at.place), at.is_post_mortem,
                           at.framework_timeout, patience_, is_reminder}}});
}

// A rank does not give up while another is being debugged, since it may be next.
void Breakpoints::tend() {
  timer_.after(std::min<Duration>(timing::debugging_lease / 5, patience_ / 2 + 1ms), [this] {
    for (PausedRank& paused : paused_) {
      if (!paused.is_announced || paused.has_given_up) continue;
      if (paused.has_viewer() ||
          Clock::now() < std::max(paused.unattended_since, last_attended_) + patience_) {
        tell(paused, paused.has_viewer() ? State::attached : State::waiting, true);
      } else {
        nobody_comes_ = true;
        tell(paused, State::gave_up, false);
        paused.give_up();
      }
    }
    if (!paused_.empty()) tend();
  });
}

// A terminal is offered only now, so that the announcement is shown before the debugger's prompt.
void Breakpoints::note(const job_event::Debugging& event) {
  if (event.state == State::attached) last_attended_ = Clock::now();
  leases_[event.rank] = event.holds_job() ? Clock::now() + timing::debugging_lease : TimePoint();
  held_until_ = {};
  for (const auto& [rank, until] : leases_) held_until_ = std::max(held_until_, until);
  if (event.state == State::waiting && !event.is_reminder) on_pause_(event.rank);
}

void Breakpoints::open_post_mortem(int rank) {
  const auto found = std::ranges::find_if(paused_, [&](const PausedRank& each) {
    return each.breakpoint().rank == rank && each.breakpoint().is_post_mortem && !each.has_given_up;
  });
  if (found != paused_.end()) {
    announce(*found);
  } else {
    emit_(lifecycle::Observed{protocol::Notice{job_event::Debugging{
        .state = State::gave_up, .rank = rank, .host = host_, .is_post_mortem = true}}});
  }
}

bool Breakpoints::has(int rank) const {
  return std::ranges::any_of(paused_, [&](const PausedRank& each) {
    return each.breakpoint().rank == rank && each.is_announced && !each.has_given_up;
  });
}

void Breakpoints::on_ask(const inspection::Ask& ask) {
  if (const auto* const size = std::get_if<inspection::Attach>(&ask.request)) {
    attach(ask, *size);
    return;
  }
  for (PausedRank& paused : paused_) {
    if (!paused.is_viewed_by(ask.viewer)) continue;
    if (const auto* const keys = std::get_if<inspection::Keys>(&ask.request)) {
      paused.type(keys->bytes.text);
    } else {
      paused.detach();
    }
  }
}

void Breakpoints::attach(const inspection::Ask& ask, inspection::Attach size) {
  std::string problem = "it is not stopped in the debugger";
  for (PausedRank& paused : paused_) {
    if (paused.breakpoint().rank != ask.rank || !paused.is_announced || paused.has_given_up)
      continue;
    problem = paused.has_viewer() ? "another terminal has it; press Ctrl-] there first"
                                  : paused.attach(ask.viewer, size, host_);
    if (!problem.empty()) continue;
    tell(paused, State::attached, true);
    return;
  }
  emit_(lifecycle::Observed{inspection::Tell{ask.viewer, inspection::Done{problem}}});
}

void Breakpoints::release_all() {
  nobody_comes_ = true;
  paused_.clear();
}

}  // namespace ddprun
