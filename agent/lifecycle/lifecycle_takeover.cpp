// How an agent's lifecycle takes part in a takeover, and how its node leaves a job that goes on.

#include <algorithm>
#include <utility>

#include "agent/lifecycle/lifecycle.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

void Lifecycle::on(protocol::Roster& roster) {
  const protocol::Epoch epoch = roster.epoch;
  const bool votes = is_voter(roster, join_.id);
  if (!succession_.on_roster(std::move(roster), now_)) {
    actions_.emplace_back(lifecycle::Redial{});
  } else if (votes) {
    send(protocol::Recorded{epoch});
  }
}

void Lifecycle::on(protocol::Resigned& resigned) {
  server_.why_resigned = std::move(resigned.cause);
  succession_.resign();
}

void Lifecycle::on(protocol::Referral& referral) {
  if (succession_.is_active() || verdict_) return;
  const std::string& dialed = join_.contact.dialed_address;
  if (net::is_loopback(referral.address) && !dialed.empty()) referral.address = dialed;
  actions_.emplace_back(lifecycle::Follow{std::move(referral.address), referral.port});
}

// Another voter has lost the server, which this one would notice only after the node timeout.
void Lifecycle::on(const lifecycle::Canvassed& canvassed) {
  actions_.emplace_back(succession_.on_canvass(canvassed.canvass, now_));
  if (canvassed.canvass.purpose != protocol::Canvass::Purpose::trial || !server_.is_connected ||
      join_.hosts_server || server_.must_answer_by != never || verdict_)
    return;
  send(protocol::Heartbeat{});
  server_.must_answer_by = now_ + timing::answer;
}

void Lifecycle::on(lifecycle::Answered& answered) {
  if (auto id = succession_.on_answer(std::move(answered), now_))
    send(protocol::Departed{std::move(*id)});
}

void Lifecycle::on(const lifecycle::SeenToEnd& word) {
  if (auto id = succession_.on_word(word)) send(protocol::Departed{std::move(*id)});
}

void Lifecycle::advance_succession() {
  if (is_due(server_.must_answer_by)) {
    server_.how_lost = "did not answer";
    actions_.emplace_back(lifecycle::Redial{});
  }
  if (abandoned_ || drain_) succession_.decline_to_serve();
  if (verdict_) succession_.retire();
  for (lifecycle::Action& action : succession_.advance(now_)) {
    if (auto* const takeover = std::get_if<lifecycle::TakeOver>(&action)) {
      takeover->inheritance.how_lost = server_.how_lost;
      takeover->join = join_;
    }
    actions_.push_back(std::move(action));
  }
}

// A spare leaves at once, unless it has a server to hand over.
bool Lifecycle::can_drain(bool is_replaced) const {
  const protocol::NodeRange nodes = join_.terms.nodes;
  const bool can_go_on =
      nodes.min < nodes.max || (is_replaced && nodes.max > 1 && join_.terms.may_restart());
  return can_go_on && has_started() && !stop_ && !verdict_ &&
         (resume_state_ || join_.hosts_server || drain_);
}

void Lifecycle::drain(int signal) {
  if (drain_) return;
  drain_ = {.signal = signal, .host = join_.host, .at = now_};
  if (resume_state_) drain_->node_rank = attempt_.assignment.node_rank;
  send(protocol::Drain{signal});
  // Only a server that has ended the attempt has reason to keep this node for longer.
  const bool is_answer_due = is_running() || own_verdict_;
  verdict_due_ = std::min(verdict_due_, is_answer_due ? now_ + timing::answer : drain_deadline());
}

// The other nodes' workers have as long to end as this one's.
TimePoint Lifecycle::drain_deadline() const {
  const protocol::Timeouts& timeouts = join_.terms.timeouts;
  return now_ + std::max(timeouts.shutdown, timeouts.teardown) + timing::unkillable +
         timing::answer;
}

void Lifecycle::on(protocol::Drain /*release*/) {
  if (!drain_ || stop_ || verdict_) return;
  conclude(measured(
      {.causes = {stop_cause(*drain_)}, .consequences = "the job goes on without this node"}));
}

}  // namespace ddprun
