#include "rendezvous/coordinator/coordinator.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/protocol/overloaded.hpp"
#include "rendezvous/protocol/timing.hpp"
#include "rendezvous/verdict/causes.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

// A scheduler signals every node at about the same time, and means one signal by it.
constexpr Duration same_relay = 1s;
// Checks visit every member, so they are spaced however many deadlines there are.
constexpr Duration check_spacing = 20ms;

}  // namespace

std::vector<coordinator::Action> Coordinator::step(coordinator::Event event, TimePoint now) {
  now_ = now;
  if (const Duration absence = overslept(next_wake(), now); absence > 0s) forgive(absence);

  std::visit(Overloaded{
                 [&](coordinator::Received& received) {
                   protocol::Message& message = received.envelope.message;
                   const auto member = links_.find(received.link);
                   if (auto* join = std::get_if<protocol::Join>(&message)) {
                     on_join(received, *join);
                   } else if (member == links_.end()) {
                     actions_.emplace_back(coordinator::Close{received.link});
                   } else if (received.envelope.attempt == attempt_) {
                     on_message(*member->second, message);
                   }
                 },
                 [&](const coordinator::ForeignJoin& foreign) {
                   refuse_stranger(
                       foreign.link,
                       different_version(protocol::version, foreign.version, foreign.address));
                 },
                 [&](const coordinator::Closed& closed) { on_closed(closed.link); },
                 [](coordinator::Tick) {},
             },
             event);

  if (now >= next_check_) check_members();
  tend_desk();
  if (inquest_) {
    if (std::optional<Verdict> verdict = inquest_->decide(now)) end(std::move(*verdict));
  }
  if (verdict_) {
    const bool all_came = !nodes_.empty() || std::ssize(members_) >= expected_nodes_;
    done_ = now >= leave_by_ || (present_ == 0 && (all_came || now >= latecomers_until_));
  }
  return std::exchange(actions_, {});
}

TimePoint Coordinator::next_wake() const {
  if (done_) return never;
  if (inquest_) return std::min(next_check_, inquest_->next_decision());
  return std::min(next_check_, desk_ && !verdict_ ? desk_->next_wake() : never);
}

void Coordinator::on_message(Member& member, protocol::Message& message) {
  member.last_heard = now_;
  const int node_rank = member.assignment.node_rank;
  if (std::exchange(member.warned_of_silence, false) && !verdict_) {
    broadcast(protocol::Notice{node_name(node_rank, member.join.host) + " answers again"});
  }
  const bool is_running = !nodes_.empty() && !verdict_;

  std::visit(
      Overloaded{
          [&](protocol::Heartbeat beat) { send(member, beat); },
          [&](protocol::Bye) { lose(member, "gave up waiting for the rendezvous server"); },
          [&](protocol::Relay relay) { on_relay(member, relay.signal); },
          [&](protocol::Ready) {
            if (is_running && !inquest_) on_ready(member);
          },
          [&](protocol::Stop stop) {
            if (!is_running) return;
            open_inquest(false).record_stop({stop.signal, node_rank, member.join.host, now_});
          },
          [&](protocol::Fault& fault) {
            if (is_running) open_inquest(false).record_fault(std::move(fault.cause));
          },
          [&](protocol::Alarm alarm) {
            if (is_running) open_inquest(alarm.settle);
          },
          [&](protocol::Evidence& evidence) {
            if (!inquest_) return;
            inquest_->record_evidence(node_rank, std::move(evidence.workers), now_);
            if (inquest_->begins_survey()) broadcast(protocol::Survey{Inquest::survey_round});
          },
          [&](const protocol::Finished& finished) {
            if (is_running) on_finished(member, finished.ranks);
          },
          [&](const protocol::Posting& posting) {
            if (is_running) deliver(board_.post(posting));
          },
          [&](const protocol::Lookup& lookup) {
            if (is_running) deliver(board_.look_up(lookup, node_rank));
          },
          [&](const auto&) {
            if (is_running) on_progress(member, message);
          },
      },
      message);
}

void Coordinator::on_finished(Member& member, const std::vector<int>& ranks) {
  if (member.has_finished()) return;
  for (const int rank : ranks) {
    const int local_rank = rank - member.assignment.first_rank;
    if (local_rank < 0 || local_rank >= member.assignment.workers) continue;
    if (member.finished_ranks.insert(rank).second) deliver(board_.rank_finished(rank));
  }
  const std::optional<Duration>& patience = member.join.timeouts.stall_warn;
  if (!std::exchange(any_rank_finished_, true) && patience) {
    outlasting_notice_ = now_ + *patience;
    check_by(outlasting_notice_);
  }
  if (member.has_finished()) ++finished_nodes_;
  end_if_finished();
}

void Coordinator::end_if_finished() {
  const int excused = absent_until_ == never ? absent_nodes_ : 0;
  if (finished_nodes_ + excused == std::ssize(nodes_) && !inquest_ && !verdict_) end({});
}

void Coordinator::on_relay(const Member& member, int signal) {
  if (nodes_.empty() || (signal != SIGUSR1 && signal != SIGUSR2 && signal != SIGKILL)) return;
  RelayRound& round = relays_[signal];
  const int sender = member.assignment.node_rank;
  const bool is_echo = !round.senders.empty() && now_ - round.began < same_relay &&
                       round.senders.insert(sender).second;
  if (is_echo) return;
  round = {now_, {sender}};
  broadcast(protocol::Relay{signal});
}

void Coordinator::on_closed(LinkId link) {
  const auto found = links_.find(link);
  if (found == links_.end()) return;
  Member& member = *found->second;
  links_.erase(found);
  member.link.reset();
  member.last_heard = now_;
  if (is_assembling()) {
    withdraw(member);
  } else {
    check_by(now_ + timing::reconnect_after_failure);
  }
}

void Coordinator::check_members() {
  next_check_ = never;
  for (auto entry = members_.begin(); entry != members_.end();) check_silence((entry++)->second);
  if (is_assembling()) tend_lobby();
  if (now_ >= outlasting_notice_) note_outlasting_ranks();
  if (now_ >= absent_until_) stop_waiting_for_absent();
  check_by(std::min({outlasting_notice_, leave_by_, absent_until_}));
  if (verdict_ && now_ < latecomers_until_) check_by(latecomers_until_);
  if (next_check_ != never) next_check_ = std::max(next_check_, now_ + check_spacing);
}

void Coordinator::check_silence(Member& member) {
  if (member.gone) return;
  const Duration node_timeout = member.join.timeouts.node;
  Duration limit = verdict_ ? 3 * timing::heartbeat(node_timeout) : node_timeout;
  if (!member.link) limit = inquest_ ? timing::reconnect_after_failure : timing::reconnect;

  const Duration silence = now_ - member.last_heard;
  if (silence >= limit && hears_nobody()) {
    forget_job();
    return;
  }
  if (silence >= limit) {
    lose(member, member.link ? fmt::format("was silent for {}", duration_text(limit))
                             : "closed its connection and did not come back");
    return;
  }
  check_by(member.last_heard + limit);

  const Duration warning = timing::silence_warning(node_timeout);
  if (nodes_.empty() || verdict_ || !member.link) return;
  // While it is warned about, the next silence could begin at any moment.
  check_by((silence < warning ? member.last_heard : now_) + warning);
  if (silence >= warning && !std::exchange(member.warned_of_silence, true)) {
    broadcast(protocol::Notice{
        fmt::format("{} has been silent for {}; it counts as lost after {} (--node-timeout)",
                    node_name(member.assignment.node_rank, member.join.host),
                    duration_text(silence), duration_text(node_timeout))});
  }
}

void Coordinator::lose(Member& member, const std::string& how) {
  if (is_assembling()) {
    withdraw(member);
    return;
  }
  if (!std::exchange(member.gone, true)) --present_;
  // A node that is merely silent keeps its link, on which the verdict waits for it.
  if (verdict_) {
    unlink(member);
  } else if (!member.has_finished()) {
    open_inquest(false).record_loss(member.assignment.node_rank, how, member.last_heard);
  }
}

void Coordinator::forgive(Duration absence) {
  for (auto& [token, member] : members_) {
    member.last_heard = std::min(now_, member.last_heard + absence);
  }
  if (inquest_) inquest_->allow_more_time(absence);
}

Inquest& Coordinator::open_inquest(bool settle) {
  if (inquest_) {
    if (settling_ && !settle) {
      settling_ = false;
      broadcast(gather_message(*inquest_));
    }
    return *inquest_;
  }
  Inquest& inquest = inquest_.emplace(node_files(), nodes_.front()->join.timeouts.teardown, now_);
  for (const Member* node : nodes_) {
    if (node->gone && node->has_finished()) {
      inquest.record_evidence(node->assignment.node_rank, {}, now_);
    }
  }
  settling_ = settle;
  broadcast(gather_message(inquest));
  check_by(now_);
  return inquest;
}

protocol::Gather Coordinator::gather_message(const Inquest& inquest) const {
  return {.settle = settling_, .verdict_within = inquest.time_left(now_)};
}

void Coordinator::end(Verdict verdict) {
  if (!nodes_.empty()) {
    verdict.elapsed = now_ - started_at_;
    verdict.nodes = static_cast<int>(nodes_.size());
    verdict.ranks = nodes_.front()->assignment.world_size;
  }
  for (Cause& cause : verdict.causes) make_printable(cause);
  broadcast(verdict);

  // The other nodes' workers may need the store until their grace is over.
  Duration grace = 0s;
  for (auto& [token, member] : members_) {
    grace = std::max({grace, member.join.timeouts.shutdown, member.join.timeouts.teardown});
    const bool ignored_inquest = inquest_ && !verdict.stopped() && member.link &&
                                 inquest_->is_waiting_for(member.assignment.node_rank) &&
                                 now_ - member.last_heard >= timing::answer;
    if (ignored_inquest && !std::exchange(member.gone, true)) --present_;
  }
  leave_by_ = now_ + grace + timing::unkillable + timing::tell_latecomers;
  // Nodes that missed the join timeout have had their time.
  const bool timed_out = std::ranges::any_of(members_, [&](const auto& entry) {
    return now_ >= entry.second.joined_at + entry.second.join.timeouts.join;
  });
  latecomers_until_ = now_ + (nodes_.empty() && !timed_out ? timing::tell_latecomers : 0s);
  verdict_ = std::move(verdict);
  inquest_.reset();
  check_by(now_);
}

void Coordinator::send(const Member& member, protocol::Message message) {
  if (member.link) actions_.emplace_back(coordinator::Send{{*member.link}, std::move(message)});
}

void Coordinator::broadcast(protocol::Message message) {
  coordinator::Send send{.message = std::move(message)};
  for (const auto& [token, member] : members_) {
    if (member.link) send.links.push_back(*member.link);
  }
  actions_.emplace_back(std::move(send));
}

void Coordinator::deliver(const std::vector<Board::Reply>& replies) {
  for (const Board::Reply& reply : replies) {
    for (const int node_rank : reply.nodes) send(*nodes_[node_rank], reply.posting);
  }
  if (board_.is_overfull()) {
    open_inquest(false).record_fault(rendezvous_cause(
        fmt::format("the workers exchanged over {} of start-up data", size_text(Board::max_bytes)),
        "send bulk data through collectives; the CPU back end suits up to about 500 ranks"));
  }
}

void Coordinator::unlink(Member& member) {
  if (!member.link) return;
  links_.erase(*member.link);
  actions_.emplace_back(coordinator::Close{*member.link});
  member.link.reset();
}

}  // namespace ddprun
