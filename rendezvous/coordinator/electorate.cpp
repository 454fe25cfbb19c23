#include "rendezvous/coordinator/electorate.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/analysis/attempt_history.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/coordinator/assignments.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::coordinator {

void Electorate::inherit(const Inheritance& inheritance) {
  protocol::Roster& roster = roster_.emplace(inheritance.roster);
  last_change_ = roster.epoch = {inheritance.term, 0};
  departures_ = inheritance.departures;
  old_server_ = roster.server.id;
  is_established_ = false;
  was_full_ = roster.voters.size() >= protocol::most_voters;
  latest_attempt_ = roster.progress.attempt;
  attempt_began_ = job_.now - roster.progress.attempt_for;
}

void Electorate::greet(const Member& member) {
  const protocol::Join& join = member.join;
  if (job_.stands_alone || join.contact.vote_port == 0) return;
  // Ids are public, so a second claim to one must not get its vote.
  if (const Member* const holder = member_of(join.id); holder != nullptr && holder != &member)
    return;
  Seat& seat = seats_[join.id];
  seat = {join.token, seat.recorded, join.terms.timeouts.vote_lease()};
  if (join.hosts_server && own_id_.empty()) {
    own_id_ = join.id;
    may_begin_ = !roster_;
    if (roster_) roster_->server = describe(member);
  }
  if (outward_address_.empty() && !is_beside_server(member)) {
    outward_address_ = join.contact.dialed_address;
    has_moved_ = true;
  }
  if (roster_) ungreeted_.push_back(join.id);
  next_inquiry_ = never;
}

void Electorate::on_recorded(const Member& member, protocol::Epoch epoch) {
  if (!roster_ || member_of(member.join.id) != &member || epoch > roster_->epoch) return;
  std::optional<protocol::Epoch>& recorded = seats_.at(member.join.id).recorded;
  recorded = std::max(recorded, std::optional(epoch));
  members_revision_.reset();
}

// Another node may have come long after, and cannot tell what the voter did before it ended.
void Electorate::on_departed(const Member& witness, const std::string& id) {
  if (!roster_ || !is_voter(*roster_, id) || id == own_id_) return;
  (witness.join.id == own_id_ ? departures_.ended : departures_.vanished).insert(id);
  members_revision_.reset();
}

void Electorate::on_goodbye(const Member& member) {
  if (roster_ && is_voter(*roster_, member.join.id) && member_of(member.join.id) == &member)
    departures_.ended.insert(member.join.id);
}

// Most of a large job's messages concern no voter, and must cost nothing here.
bool Electorate::has_changed() const {
  return members_revision_ != job_.members.revision() || absent_until_ != job_.absent_until ||
         has_news_ || !is_established_ || job_.now >= next_inquiry_;
}

const Member* Electorate::member_of(const std::string& id) const {
  const auto seat = seats_.find(id);
  return seat == seats_.end() ? nullptr : job_.members.find(seat->second.token);
}

bool Electorate::is_present(const std::string& id) const {
  const Member* const member = member_of(id);
  return member != nullptr && !member->gone && !departures_.has(id);
}

// An elected server gives every voter the time to find it.
bool Electorate::may_yet_come(const std::string& id) const {
  return job_.absent_until != never && id != old_server_ && !departures_.has(id) &&
         !seats_.contains(id);
}

bool Electorate::has_all_returned() const {
  return roster_ && is_established_ && !was_full_ &&
         std::ranges::none_of(roster_->voters,
                              [this](const auto& voter) { return may_yet_come(voter.id); });
}

Agrees Electorate::has_recorded(protocol::Epoch epoch) const {
  return [this, epoch](const std::string& id) {
    const auto seat = seats_.find(id);
    return seat != seats_.end() && seat->second.recorded >= epoch;
  };
}

protocol::Voter Electorate::describe(const Member& member) const {
  const std::string beside = outward_address_.empty() ? "127.0.0.1" : outward_address_;
  return {member.join.id, member.join.host,
          is_beside_server(member) ? beside : member.addresses.agent,
          member.join.contact.vote_port};
}

void Electorate::advance() {
  if (may_begin_ && job_.has_started()) begin();
  if (!roster_ || own_id_.empty()) return;
  if (has_changed()) review(*roster_);
  job_.check_by(next_inquiry_);
}

void Electorate::review(protocol::Roster& roster) {
  members_revision_ = job_.members.revision();
  absent_until_ = job_.absent_until;
  const bool has_moved = std::exchange(has_moved_, false);
  const auto move_outward = [this](protocol::Voter& voter) {
    if (net::is_loopback(voter.address)) voter.address = outward_address_;
  };
  if (has_moved) {
    move_outward(roster.server);
    std::ranges::for_each(roster.voters, move_outward);
    std::ranges::for_each(roster.former, move_outward);
  }
  if (has_moved || has_news_) publish(roster, has_moved);
  for (const std::string& id : std::exchange(ungreeted_, {})) {
    if (const Member* const member = member_of(id))
      job_.send(*member, current(roster, is_voter(roster, id) ? most_past_attempts : 0));
  }
  if (is_majority(roster, departures_, has_recorded(last_change_))) {
    is_established_ = true;
    change_voters(roster);
  }
  inquire(roster);
}

// No node knows an earlier roster, so the first needs nobody's consent.
void Electorate::begin() {
  may_begin_ = has_moved_ = false;
  const Member* const own = member_of(own_id_);
  if (own == nullptr || !job_.may_restart()) return;
  protocol::Roster& roster = roster_.emplace();
  roster.secret = own->join.vote_secret;
  roster.server = describe(*own);
  roster.voters = choose_voters();
  publish(roster, true);
  last_change_ = roster.epoch;
}

// Tokens are random, so a large job's voters are spread over its racks.
std::vector<protocol::Voter> Electorate::choose_voters() const {
  std::vector<protocol::Voter> chosen;
  if (!roster_) return chosen;
  for (const protocol::Voter& voter : roster_->voters) {
    if (is_present(voter.id) || may_yet_come(voter.id)) chosen.push_back(voter);
  }
  if (!has_voter(chosen, own_id_)) chosen.push_back(roster_->server);
  for (const auto& [token, member] : job_.members) {
    if (chosen.size() >= protocol::most_voters) break;
    const std::string& id = member.join.id;
    if (member.link && member_of(id) == &member && is_present(id) && !has_voter(chosen, id))
      chosen.push_back(describe(member));
  }
  return chosen;
}

// The voters change in two steps, and in between a decision needs the old and the new. So any two
// rosters that nodes may still act on have a group in common.
void Electorate::change_voters(protocol::Roster& roster) {
  if (roster.former.empty()) {
    std::vector<protocol::Voter> chosen = choose_voters();
    const Agrees is_here = [this](const std::string& id) { return is_present(id); };
    if (chosen == roster.voters || !is_majority(roster, departures_, is_here)) return;
    roster.former = std::exchange(roster.voters, std::move(chosen));
  } else {
    roster.former.clear();
    const auto is_past = [&](const std::string& id) { return !is_voter(roster, id); };
    std::erase_if(departures_.ended, is_past);
    std::erase_if(departures_.vanished, is_past);
    std::erase_if(seats_, [&](const auto& seat) {
      return is_past(seat.first) && member_of(seat.first) == nullptr;
    });
  }
  ++roster.changes;
  publish(roster, roster.former.empty());
  last_change_ = roster.epoch;
}

void Electorate::publish(protocol::Roster& roster, bool to_all) {
  has_news_ = false;
  ++roster.epoch.number;
  for (const protocol::Voter& voter : all_voters(roster)) {
    const Member* const member = member_of(voter.id);
    if (member == nullptr) continue;
    const bool is_up_to_date = seats_.at(voter.id).recorded.has_value();
    job_.send(*member, current(roster, is_up_to_date ? 1 : most_past_attempts));
  }
  if (!to_all) return;
  Send to_others{.message = current(roster, 0)};
  for (const auto& [token, member] : job_.members) {
    if (member.link && member.join.contact.vote_port != 0 && !is_voter(roster, member.join.id))
      to_others.links.push_back(*member.link);
  }
  job_.actions.emplace_back(std::move(to_others));
}

protocol::Roster Electorate::current(protocol::Roster roster, std::size_t earlier_attempts) const {
  const std::vector<PastAttempt>& earlier = job_.recovery.earlier();
  const auto count = static_cast<std::ptrdiff_t>(std::min(earlier.size(), earlier_attempts));
  const Member* const own = member_of(own_id_);
  const Duration running_for = job_.now - job_.started_at;
  roster.progress = {.attempt = std::max(latest_attempt_, job_.attempt),
                     .restarts = job_.recovery.restarts(),
                     .node_count = job_.node_count,
                     .world_size = job_.world_size,
                     .server_rank = own != nullptr ? own->last_rank : std::nullopt,
                     .running_for = running_for,
                     .attempt_for = job_.now - attempt_began_,
                     .lost = job_.time_account.lost(running_for),
                     .is_home_shared = job_.access.is_home_shared(),
                     .earlier = {earlier.end() - count, earlier.end()}};
  return roster;
}

void Electorate::inquire(const protocol::Roster& roster) {
  const bool is_due = next_inquiry_ == never || job_.now >= next_inquiry_;
  TimePoint next = never;
  for (const protocol::Voter& voter : all_voters(roster)) {
    const Member* const member = member_of(voter.id);
    if (departures_.ended.contains(voter.id) || (member != nullptr && member->link)) continue;
    if (member == nullptr && has_lapsed(voter.id)) departures_.vanished.insert(voter.id);
    if (is_due) ask_about(voter);
    // While it is a member, the answer decides whether this server may go on.
    next = std::min(next, job_.now + (member != nullptr ? timing::search : timing::call));
  }
  next_inquiry_ = is_due || next == never ? next : std::min(next, next_inquiry_);
}

// A voter that is missing may be dead or cut off, and only a node on its machine can tell which.
void Electorate::ask_about(const protocol::Voter& voter) {
  const Member* witness = nullptr;
  for (const auto& [token, member] : job_.members) {
    const bool is_there = member.link && member.join.contact.vote_port != 0 &&
                          describe(member).address == voter.address;
    if (is_there && (witness == nullptr || member.join.hosts_server)) witness = &member;
  }
  if (witness != nullptr) job_.send(*witness, protocol::Inquiry{voter});
}

// While this server has half of the voters, the others can have elected nobody, and so they lose
// their votes in the end. Otherwise a job of two could never replace a voter that fell silent.
bool Electorate::has_lapsed(const std::string& id) {
  const auto seat = seats_.find(id);
  if (seat == seats_.end()) return false;
  TimePoint& since = seat->second.missed_since;
  since = std::min(since, job_.now);
  // The two clocks may not run quite alike.
  return job_.now - since > seat->second.lease * 9 / 8;
}

// An old answer would not show that the voters have elected nobody since.
bool Electorate::clears_attempt() {
  if (!roster_) return true;
  protocol::Roster& roster = *roster_;
  if (latest_attempt_ <= job_.attempt || job_.now >= clearance_expires_) {
    latest_attempt_ = job_.attempt + 1;
    attempt_began_ = job_.now;
    publish(roster, false);
    clearance_ = roster.epoch;
    clearance_expires_ = job_.now + timing::answer;
  }
  job_.check_by(clearance_expires_);
  return is_half(roster, departures_, has_recorded(clearance_));
}

void Electorate::note_progress(bool is_beginning) {
  if (is_beginning) attempt_began_ = job_.now;
  has_news_ = true;
}

bool Electorate::is_settled() const {
  return !roster_ ||
         (roster_->former.empty() && is_half(*roster_, departures_, has_recorded(roster_->epoch)));
}

std::optional<Cause> Electorate::why_outvoted() const {
  if (!roster_ || own_id_.empty() || job_.absent_until != never || !has_changed())
    return std::nullopt;
  const Agrees is_here = [this](const std::string& id) { return is_present(id); };
  if (is_established_ && is_half(*roster_, departures_, is_here)) return std::nullopt;
  std::vector<std::string> hosts;
  for (const protocol::Voter& voter : all_voters(*roster_)) {
    if (!is_present(voter.id)) hosts.push_back(voter.host);
  }
  std::ranges::sort(hosts, natural_less);
  Cause cause = rendezvous_cause(
      fmt::format("the rendezvous server on {} lost most of the nodes that vote ({}), which may "
                  "have gone on without it",
                  roster_->server.host, join(hosts, ", ")),
      "see whether the job runs on there; if it does not, start it again");
  cause.kind = CauseKind::node_lost;
  return cause;
}

bool Electorate::has_successor() const {
  if (!roster_) return false;
  return std::ranges::any_of(all_voters(*roster_), [this](const protocol::Voter& voter) {
    return voter.id != own_id_ && is_present(voter.id) && !member_of(voter.id)->drain;
  });
}

}  // namespace ddprun::coordinator
