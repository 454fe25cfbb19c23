#include "agent/lifecycle/succession.hpp"

#include <algorithm>
#include <functional>

#include "rendezvous/analysis/attempt_history.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

// Voters notice a closed connection at slightly different times, so the first rounds come quickly.
constexpr Duration first_search_pause = 10ms;
// Voters stand in the order of the roster, this far apart, so that votes are seldom split.
constexpr Duration candidates_turn = 150ms;
constexpr Duration time_to_win = 1s;
// A scheduler does not say how a task ended. Later than this, a server that was only cut off may
// have finished the job alone.
constexpr Duration schedulers_word_holds = 30s;
// A task outlives its agent's connections by a few seconds at most.
constexpr int most_questions = 4;

}  // namespace

bool Succession::has_other_voters() const {
  return roster_ && std::ranges::any_of(roster_->voters,
                                        [this](const auto& voter) { return voter.id != id_; });
}

void Succession::on_connected(bool hosts_server, std::string dialed_address) {
  is_server_ = hosts_server;
  dialed_address_ = std::move(dialed_address);
  search_.reset();
}

void Succession::on_disconnected(TimePoint now) {
  if (!roster_ || is_server_ || search_) return;
  last_search_ = std::max(now, last_search_ + first_search_pause);
  search_ = {.next_round = last_search_,
             .pause = first_search_pause,
             .server_lost_at = now + timing::reconnect_after_failure};
}

// What comes first after a gap may be old. A server that had gone on without this node would hang
// up soon after.
void Succession::on_heard(TimePoint now) {
  if (roster_ && now - last_heard_ > lease_) lapsed_at_ = now;
  last_heard_ = now;
  for (std::optional<TimePoint>* gap : {&woke_at_, &lapsed_at_}) {
    if (*gap && now - **gap > timing::reconnect + timing::redial) gap->reset();
  }
}

bool Succession::on_roster(protocol::Roster roster, TimePoint now) {
  if (roster.epoch.term < term_) return false;
  learn_term(roster.epoch.term);
  adopt(std::move(roster), now);
  return true;
}

void Succession::adopt(protocol::Roster roster, TimePoint now) {
  const bool is_news = !roster_ || roster_->electorate() != roster.electorate();
  if (roster_) {
    std::vector<PastAttempt>& earlier = roster.progress.earlier;
    for (PastAttempt& attempt : earlier) remember(roster_->progress.earlier, std::move(attempt));
    earlier = std::move(roster_->progress.earlier);
    std::erase_if(earlier, [&](const auto& each) { return each.number > roster.progress.attempt; });
    roster.secret = std::move(roster_->secret);
  }
  if (is_news && is_voter(roster, id_))
    actions_.emplace_back(lifecycle::Voting{roster.electorate()});
  roster_ = std::move(roster);
  roster_at_ = now;
}

protocol::Roster Succession::aged_roster(TimePoint now) const {
  protocol::Roster roster = roster_.value_or(protocol::Roster{});
  roster.progress.running_for += now - roster_at_;
  roster.progress.attempt_for += now - roster_at_;
  return roster;
}

// A later term means that a majority had lost the server, even if no election has succeeded.
void Succession::learn_term(int term) {
  if (term <= term_) return;
  term_ = term;
  voted_for_.clear();
  if (search_ && std::exchange(search_->candidate_until, std::nullopt)) search_->backers.clear();
  resign();
}

void Succession::resign() {
  if (std::exchange(is_server_, false)) actions_.emplace_back(lifecycle::Resign{});
}

void Succession::on_inquiry(const protocol::Voter& voter) {
  if (roster_ && !calling_.contains(voter.id)) call(voter, Purpose::search);
}

// With an older roster than the launcher knows of, this node cannot tell what that voter did last.
std::optional<std::string> Succession::on_word(const lifecycle::SeenToEnd& word) {
  if (!roster_ || !is_voter(*roster_, word.id) || word.id == id_) return std::nullopt;
  const bool is_current = roster_->electorate() >= word.electorate;
  (is_current ? departures_.ended : departures_.vanished).insert(word.id);
  return is_server_ && roster_->epoch.term >= word.electorate.term ? std::optional(word.id)
                                                                   : std::nullopt;
}

void Succession::on_scheduler(const lifecycle::SchedulerAnswered& answer, TimePoint now) {
  if (!search_) return;
  if (answer.has_ended && now - last_heard_ <= schedulers_word_holds)
    departures_.vanished.insert(answer.id);
  search_->next_question = now + search_->questions * 1s;
}

protocol::Ballot Succession::on_canvass(const protocol::Canvass& canvass, TimePoint now) {
  protocol::Ballot ballot{.from = id_, .to = canvass.from, .purpose = canvass.purpose};
  if (!roster_) return {.from = id_};
  const protocol::Roster& roster = *roster_;
  const bool is_new_server = canvass.purpose == Purpose::victory && canvass.term >= term_ &&
                             canvass.term > roster.epoch.term;
  // A node that still has its server takes no notice of candidates.
  const bool has_server = !search_ && !is_server_;
  const bool is_following = has_server && canvass.term == term_;
  if (!has_server || is_new_server) learn_term(canvass.term);
  for (const protocol::Voter& voter : all_voters(roster)) {
    if (is_new_server && !is_following && voter.id == canvass.from) follow(voter);
  }
  ballot.is_granted = would_back(canvass, now);
  if (ballot.is_granted && canvass.purpose == Purpose::vote && search_) {
    voted_for_ = canvass.from;
    search_->stands_from = now + time_to_win;
  }
  ballot.term = term_;
  ballot.is_server = is_server_;
  if (roster.epoch > canvass.held) ballot.newer.emplace(aged_roster(now)).secret.clear();
  return ballot;
}

bool Succession::would_back(const protocol::Canvass& canvass, TimePoint now) const {
  if (!may_vote_ || has_lapsed(now) || !roster_ || !search_ || canvass.held < roster_->epoch)
    return false;
  if (now < search_->server_lost_at && !departures_.has(roster_->server.id)) return false;
  return canvass.purpose == Purpose::trial ||
         (canvass.purpose == Purpose::vote && canvass.term == term_ &&
          (voted_for_.empty() || voted_for_ == canvass.from));
}

std::optional<std::string> Succession::on_answer(lifecycle::Answered answer, TimePoint now) {
  const std::string& id = answer.voter.id;
  if (const auto call = calling_.find(id); call != calling_.end()) calling_.erase(call);
  if (!roster_) return std::nullopt;
  // No partition comes between two agents on one machine, so the other was with this one to its
  // end.
  const bool has_ended = answer.is_vacant && !woke_at_;
  const bool is_gone = answer.is_vacant || (answer.ballot && answer.ballot->from != id);
  if (is_gone && (search_ || is_server_))
    (has_ended ? departures_.ended : departures_.vanished).insert(id);
  const bool is_report = is_gone && !search_ && (has_ended || !is_server_ || !woke_at_);
  if (search_ && id == roster_->server.id)
    search_->server_lost_at = std::min(search_->server_lost_at, now);
  if (search_ && !search_->candidate_until) search_->backers.erase(id);
  if (answer.ballot && answer.ballot->to == id_)
    on_ballot(answer.voter, std::move(*answer.ballot), now);
  return is_report ? std::optional(id) : std::nullopt;
}

void Succession::on_ballot(const protocol::Voter& voter, protocol::Ballot ballot, TimePoint now) {
  if (search_ || is_server_) learn_term(ballot.term);
  if (!search_ || !roster_) return;
  Search& search = *search_;
  if (ballot.is_server && ballot.term == term_ && !departures_.ended.contains(ballot.from)) {
    follow(voter);
  } else if (ballot.newer && ballot.newer->epoch > roster_->epoch) {
    const bool has_other_server = ballot.newer->server.id != roster_->server.id;
    adopt(std::move(*ballot.newer), now);
    search.backers.clear();
    search.candidate_until.reset();
    search.next_round = now;
    if (!has_other_server) return;
    dialed_address_.clear();
    search.turn = 0;
    search.server_lost_at = now + timing::reconnect_after_failure;
  } else if (ballot.is_granted &&
             (search_->candidate_until ? ballot.purpose == Purpose::vote && ballot.term == term_
                                       : ballot.purpose == Purpose::trial)) {
    search_->backers.insert(ballot.from);
  }
}

void Succession::follow(const protocol::Voter& server) {
  search_.reset();
  actions_.emplace_back(lifecycle::Follow{server.address, server.port});
}

void Succession::call(protocol::Voter voter, Purpose purpose) {
  if (!roster_) return;
  // The server may have several addresses, of which this node reaches only one.
  if (voter.id == roster_->server.id && term_ == roster_->epoch.term && !dialed_address_.empty())
    voter.address = dialed_address_;
  calling_.insert(voter.id);
  actions_.emplace_back(lifecycle::Call{std::move(voter), {purpose, id_, term_, roster_->epoch}});
}

void Succession::call_all(Purpose purpose, bool even_if_calling) {
  if (!roster_) return;
  for (protocol::Voter& voter : all_voters(*roster_)) {
    if (voter.id != id_ && !departures_.ended.contains(voter.id) &&
        (even_if_calling || !calling_.contains(voter.id)))
      call(std::move(voter), purpose);
  }
}

std::vector<lifecycle::Action> Succession::advance(TimePoint now) {
  if (search_ && now >= search_->next_round) search_on(*search_, now);
  if (search_) consider_standing(*search_, now);
  return std::exchange(actions_, {});
}

TimePoint Succession::next_wake() const {
  return search_ ? std::min(search_->next_round, search_->next_decision) : never;
}

void Succession::search_on(Search& search, TimePoint now) {
  if (!roster_) return;
  const protocol::Roster& roster = *roster_;
  if (is_voter(roster, id_)) {
    const Purpose asked = may_stand(now) ? Purpose::trial : Purpose::search;
    call_all(search.candidate_until ? Purpose::vote : asked, false);
    search.next_round = now + search.pause;
    search.pause = std::min(2 * search.pause, timing::search);
    return;
  }
  // The others may be thousands, so each calls the server and then one voter at a time.
  std::vector<protocol::Voter> voters = all_voters(*roster_);
  const std::size_t spread = std::hash<std::string>()(id_);
  const protocol::Voter& next = search.turn++ % 3 == 0 || voters.empty()
                                    ? roster_->server
                                    : voters[(spread + search.turn * 2 / 3) % voters.size()];
  if (!calling_.contains(next.id)) call(next, Purpose::search);
  constexpr int steps = 64;
  const Duration pause = timing::search_by_others(roster.progress.node_count);
  search.next_round = now + pause / 2 + pause * static_cast<int>(spread % steps) / (2 * steps);
}

void Succession::consider_standing(Search& search, TimePoint now) {
  search.next_decision = never;
  if (!may_stand(now) || !roster_) return;
  if (departures_.has(roster_->server.id) || roster_->server.id == id_)
    search.server_lost_at = std::min(search.server_lost_at, now);
  if (search.candidate_until && now >= *search.candidate_until) {
    search.candidate_until.reset();
    search.backers.clear();
  }
  if (!search.candidate_until) {
    const TimePoint turn =
        std::max(search.server_lost_at, search.stands_from) + head_start_of_others();
    if (now < turn) {
      search.next_decision = turn;
      return;
    }
    if (!has_majority(search, departures_)) {
      ask_scheduler(search, now);
      return;
    }
    ++term_;
    voted_for_ = id_;
    search.backers.clear();
    search.candidate_until = search.stands_from = now + time_to_win;
    call_all(Purpose::vote, true);
  }
  search.next_decision = search.stands_from;
  if (!has_majority(search, departures_)) return;
  search_.reset();
  is_server_ = true;
  actions_.emplace_back(lifecycle::TakeOver{{aged_roster(now), term_, departures_}});
  call_all(Purpose::victory, true);
}

// A question is a load on the whole cluster, so it is put only if the answer would decide.
void Succession::ask_scheduler(Search& search, TimePoint now) {
  if (!roster_ || now < search.next_question || search.questions >= most_questions ||
      now - last_heard_ > schedulers_word_holds || roster_->server.id == id_)
    return;
  Departures supposed = departures_;
  supposed.vanished.insert(roster_->server.id);
  if (!has_majority(search, supposed)) return;
  ++search.questions;
  search.next_question = never;
  actions_.emplace_back(lifecycle::AskScheduler{roster_->server});
}

bool Succession::has_majority(const Search& search, const Departures& departures) const {
  return roster_ && is_majority(*roster_, departures, [&](const std::string& id) {
           return id == id_ || search.backers.contains(id);
         });
}

Duration Succession::head_start_of_others() const {
  Duration wait{};
  if (!roster_) return wait;
  for (const protocol::Voter& voter : all_voters(*roster_)) {
    if (voter.id == roster_->server.id || departures_.has(voter.id)) continue;
    if (voter.id == id_) break;
    wait += candidates_turn;
  }
  return wait;
}

}  // namespace ddprun
