#include "rendezvous/coordinator/attempt.hpp"

#include <algorithm>
#include <csignal>
#include <memory>
#include <utility>
#include <variant>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/ensure.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/coordinator/assignments.hpp"
#include "rendezvous/coordinator/suspect_nodes.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::coordinator {

Attempt::Attempt(JobState& job) : job_(job), began_(job.now) {
  ensure(!job.members.is_any_clearing(), "no old worker is left when an attempt starts");
  const NodePool::Order order = job.pool.order();
  std::vector<protocol::Assignment> assignments = assign(order.nodes);
  const bool is_first = !job.has_started();
  if (is_first) {
    if (order.repeated_rank) job.announce(job_event::NodeRankRepeated{*order.repeated_rank});
    job.run = order.nodes.front()->join.id;
    job.started_at = job.now;
    job.recovery = Recovery(order.nodes.front()->join.terms);
  } else {
    ++job.attempt;
  }
  // The node that hosts the server keeps hosting it, even when left out of this attempt.
  if (assignments.front().server_node) job.server_node = assignments.front().server_node;
  job.node_count = assignments.front().node_count;
  job.world_size = assignments.front().world_size;
  if (job.stands_alone) job.absent_until = never;
  job.warnings.clear();
  job.log_arrivals();

  for (protocol::Assignment& assignment : assignments) {
    Member& member = *job.members.find(order.nodes[assignment.node_rank]->join.token);
    assignment.run = job.run;
    assignment.attempt = job.attempt;
    assignment.restarts = job.recovery.restarts();
    assignment.server_node = job.server_node;
    member.is_running = true;
    job.access.note_program(member.join);
    member.part = {.is_newcomer = !is_first && !member.last_rank};
    member.last_rank = assignment.node_rank;
    member.assignment = std::move(assignment);
    nodes_.push_back(&member);
  }
  job.choose_console_lead();
  history_.begin(nodes_);
  job.actions.reserve(job.actions.size() + job.members.size());
  for (auto& [token, member] : job.members) {
    if (!member.is_running && std::exchange(member.last_rank, std::nullopt))
      job.say_if_set_aside(member);
    send_status(member);
  }
}

Attempt::Attempt(JobState& job, const protocol::JobTerms& terms, int master_port, TimePoint began)
    : job_(job), began_(began), absent_nodes_(job.node_count) {
  for (int node_rank = 0; node_rank < job.node_count; ++node_rank) {
    Member& stand_in = stand_ins_.emplace_back();
    stand_in.part.is_absent = stand_in.gone = true;
    stand_in.join = {.host = "not heard from since the server came back", .terms = terms};
    stand_in.assignment = {.node_rank = node_rank, .workers = 0, .master_port = master_port};
    nodes_.push_back(&stand_in);
  }
  job.keepers.clear();
}

void Attempt::on_message(Member& member, protocol::Message& message) {
  const int node_rank = member.assignment.node_rank;
  std::visit(
      Overloaded{
          [&](protocol::Notice& notice) { on_event(member, notice.event); },
          [&](protocol::Ready) { on_ready(member); },
          [&](protocol::Alarm alarm) { collect_failure(alarm.settle); },
          [&](protocol::Fault& fault) { collect_failure().record_fault(std::move(fault.cause)); },
          [&](protocol::Evidence& evidence) { on_evidence(node_rank, std::move(evidence)); },
          [&](protocol::Finished& finished) { on_finished(member, std::move(finished)); },
          [&](const protocol::Software& software) {
            if (auto warning = software_.add(software, node_name(node_rank, member.join.host)))
              job_.announce(
                  job_event::SoftwareDiffers{job_.warnings.emplace_back(std::move(*warning))});
          },
          [&](const protocol::Posting& posting) { deliver(store_.post(posting)); },
          [&](const protocol::Lookup& lookup) { deliver(store_.look_up(lookup, node_rank)); },
          [&](const auto&) {
            if (!collector_) {
              progress_.on_message(member, message);
            } else if (auto* const snapshots = std::get_if<protocol::NodeSnapshot>(&message)) {
              collector_->record_snapshots(node_rank, std::move(*snapshots));
            }
          },
      },
      message);
}

void Attempt::on_event(const Member& member, JobEvent& event) {
  auto* const debugging = std::get_if<job_event::Debugging>(&event);
  if (debugging == nullptr) {
    history_.on_event(member, event);
    return;
  }
  if (post_mortem_ && debugging->is_post_mortem)
    post_mortem_->until = job_.now + (debugging->holds_job() ? timing::debugging_lease : 0s);
  job_.announce(std::move(*debugging));
}

int Attempt::pass_on(const inspection::Ask& ask) {
  Send send{.message = ask};
  for (const Member* node : nodes_) {
    const int local_rank =
        ask.rank.value_or(node->assignment.first_rank) - node->assignment.first_rank;
    if (node->link && !node->gone && local_rank >= 0 && local_rank < node->assignment.workers)
      send.links.push_back(*node->link);
  }
  const auto count = static_cast<int>(send.links.size());
  job_.actions.emplace_back(std::move(send));
  return count;
}

// No worker starts before every node has passed its checks and node 0 serves the store.
void Attempt::on_ready(Member& member) {
  if (collector_ || (job_.stands_alone && job_.absent_until != never)) return;
  // In a resumed job, the others may have started before the server went away.
  if (!stand_ins_.empty() || ready_nodes_ == job_.node_count) {
    job_.send(member, protocol::Start{});
  } else if (!std::exchange(member.part.is_ready, true) && ++ready_nodes_ == job_.node_count) {
    job_.broadcast(protocol::Start{});
  }
}

void Attempt::on_finished(Member& member, protocol::Finished finished) {
  member.part.logged = std::move(finished.logged);
  if (member.has_finished()) return;
  for (const int rank : finished.ranks) {
    const int local_rank = rank - member.assignment.first_rank;
    if (local_rank < 0 || local_rank >= member.assignment.workers) continue;
    if (member.part.finished_ranks.insert(rank).second) deliver(store_.rank_finished(rank));
  }
  if (!std::exchange(any_rank_finished_, true)) progress_.on_first_finished_rank(member);
  if (member.has_finished()) ++finished_nodes_;
}

void Attempt::deliver(const std::vector<KeyValueStore::Reply>& replies) {
  for (const KeyValueStore::Reply& reply : replies) {
    for (const int node_rank : reply.nodes) job_.send(*nodes_[node_rank], reply.posting);
  }
  if (!store_.is_overfull()) return;
  collect_failure().record_fault(rendezvous_cause(
      fmt::format("the workers exchanged over {} of start-up data",
                  size_text(KeyValueStore::max_bytes)),
      "send bulk data through collectives; the CPU back end suits up to about 500 ranks"));
}

void Attempt::on_loss(const Member& member, const std::string& how, TimePoint last_heard) {
  if (!collector_) job_.record(job_event::StoodStill{job_.now - last_heard});
  collect_failure().record_loss(member.assignment.node_rank, how, last_heard);
}

void Attempt::on_stop(const StopRequest& request) {
  is_last_ = true;
  collect_failure().record_stop(request);
}

void Attempt::on_abort(Cause cause) {
  is_last_ = true;
  collect_failure().record_fault(std::move(cause));
}

void Attempt::on_drain(const Member& member) {
  if (drained_host_.empty()) drained_host_ = member.join.host;
}

// The first call asks every node for its evidence.
FailureCollector& Attempt::collect_failure(bool settle) {
  if (collector_) {
    if (is_settling_ && !settle) {
      is_settling_ = false;
      job_.broadcast(gather_message(*collector_));
    }
    return *collector_;
  }
  FailureCollector& collector = collector_.emplace(
      node_evidence(nodes_), nodes_.front()->join.terms.timeouts.teardown, job_.now);
  for (const Member* node : nodes_) {
    if (node->gone && node->has_finished())
      collector.record_evidence(node->assignment.node_rank, {}, job_.now);
  }
  is_settling_ = settle;
  job_.broadcast(gather_message(collector));
  job_.check_by(job_.now);
  return collector;
}

protocol::Gather Attempt::gather_message(const FailureCollector& collector) const {
  return {.settle = is_settling_, .verdict_within = collector.time_left(job_.now)};
}

void Attempt::on_evidence(int node_rank, protocol::Evidence evidence) {
  if (!collector_) return;
  collector_->record_evidence(node_rank, std::move(evidence.workers), job_.now);
  if (collector_->begins_survey()) job_.broadcast(protocol::Survey{FailureCollector::survey_round});
}

void Attempt::allow_more_time(Duration extra) {
  if (collector_) collector_->allow_more_time(extra);
}

TimePoint Attempt::next_wake() const {
  if (post_mortem_) return post_mortem_->until;
  return collector_ ? collector_->next_decision() : progress_.next_wake();
}

Transition Attempt::advance() {
  if (post_mortem_) {
    if (!is_last_ && drained_host_.empty() && job_.now < post_mortem_->until) return std::nullopt;
    return restart_or_end(std::move(post_mortem_->verdict));
  }
  const int excused = job_.absent_until == never ? absent_nodes_ : 0;
  if (collector_) {
    progress_.reset();
  } else if (finished_nodes_ + excused == job_.node_count) {
    return conclude_success();
  } else if (std::optional<Cause> hang = progress_.advance()) {
    collect_failure().record_fault(std::move(*hang));
  }
  if (collector_) return conclude_failure(*collector_);
  return drained_host_.empty()
             ? grow_if_due()
             : resize("the job goes on without " + drained_host_ + ", which was asked to leave");
}

Transition Attempt::conclude_success() {
  std::vector<WorkerReport> logged;
  for (const Member* node : nodes_)
    logged.insert(logged.end(), node->part.logged.begin(), node->part.logged.end());
  if (auto error = swallowed_errors(logged, job_.world_size)) job_.announce(std::move(*error));
  return EndJob{};
}

Transition Attempt::conclude_failure(FailureCollector& collector) {
  std::optional<Verdict> reached = collector.decide(job_.now);
  if (!reached) return std::nullopt;
  Verdict verdict = measured(std::move(*reached));
  for (Member* node : nodes_) {
    const bool ignored_it = !verdict.stopped() && node->link &&
                            collector.is_waiting_for(node->assignment.node_rank) &&
                            job_.now - node->last_heard >= timing::answer;
    if (ignored_it) job_.members.mark_gone(*node);
  }
  const std::optional<int> culprit = verdict.causes.front().rank;
  if (!nodes_.front()->join.terms.post_mortem || !culprit || is_last_)
    return restart_or_end(std::move(verdict));
  post_mortem_ = {std::move(verdict), job_.now + timing::debugging_lease};
  job_.announce(job_event::Debugging{
      .state = job_event::Debugging::State::wanted, .rank = *culprit, .is_post_mortem = true});
  return std::nullopt;
}

Transition Attempt::restart_or_end(Verdict verdict) {
  if (!job_.may_restart() || is_last_) return EndJob{std::move(verdict)};

  Recovery::Decision decision = job_.recovery.after_failure(
      job_.attempt, verdict,
      mark_suspect_nodes(job_, nodes_, verdict.causes.front(), verdict.elapsed));
  if (decision.goes_on)
    return EndAttempt{{.verdict = std::move(verdict), .plan = std::move(decision.text)},
                      decision.pause};
  verdict.why_final = std::move(decision.text);
  return EndJob{std::move(verdict)};
}

// Each resize costs a restart, so nodes that arrive close together are taken in together.
Transition Attempt::grow_if_due() {
  const int size = job_.pool.next_size();
  if (size <= job_.node_count || any_rank_finished_) {
    growth_due_ = never;
    return std::nullopt;
  }
  const bool is_full = size == job_.recovery.nodes().max;
  const Duration wait = is_full ? 0s : nodes_.front()->join.terms.timeouts.last_call;
  growth_due_ = std::min(growth_due_, job_.now + wait);
  job_.check_by(growth_due_);
  if (job_.now < growth_due_) return std::nullopt;
  return resize(fmt::format("the job grows from {} to {} nodes", job_.node_count, size));
}

Transition Attempt::resize(std::string why) {
  const Verdict verdict = measured({});
  job_.recovery.after_growth(job_.attempt, verdict);
  return EndAttempt{
      {.verdict = verdict, .plan = std::move(why) + "; its workers get SIGTERM, and start again"}};
}

Verdict Attempt::measured(Verdict verdict) const {
  for (Cause& cause : verdict.causes) make_printable(cause);
  verdict.elapsed = job_.now - began_;
  verdict.nodes = job_.node_count;
  verdict.ranks = job_.world_size;
  return verdict;
}

void Attempt::end(EndAttempt ending) {
  protocol::Restart& order = ending.order;
  job_.time_account.note(job_.now - job_.started_at, job_event::AttemptEnded{});
  order.run = job_.run;
  order.attempt = job_.attempt;
  order.restarts = job_.recovery.restarts();
  const auto clearing = std::make_shared<const protocol::Restart>(order);
  Send send{.message = std::move(order)};
  for (Member* node : std::exchange(nodes_, {})) {
    if (node->part.is_absent) continue;
    node->is_running = node->warned_of_silence = false;
    if (node->gone) {
      job_.withdraw(*node);
      continue;
    }
    job_.members.set_clearing(*node, clearing);
    if (node->link) send.links.push_back(*node->link);
  }
  job_.choose_console_lead();
  job_.actions.emplace_back(std::move(send));
  for (auto& [token, member] : job_.members) job_.reassess(member);
  job_.pause_until = std::max(job_.pause_until, job_.now + ending.pause);
  job_.check_by(job_.now);
}

void Attempt::send_status(const Member& member) const {
  if (member.clearing) {
    job_.send(member, *member.clearing);
  } else if (member.is_running) {
    job_.send(member, member.assignment);
    if (collector_) job_.send(member, gather_message(*collector_));
  } else if (member.last_rank) {
    job_.send(member, protocol::Waiting{"", job_.run, job_.server_node});
  } else {
    job_.send(member, job_.status_of_spare(member));
  }
}

// A restarted server can reuse an attempt number, so the master port is compared too.
bool Attempt::awaits(const protocol::Assignment& held) const {
  if (held.node_count != std::ssize(nodes_)) return false;
  const Member& place = *nodes_[held.node_rank];
  return place.part.is_absent && place.assignment.master_port == held.master_port;
}

void Attempt::resume(Member& member, protocol::Assignment held) {
  member.is_running = true;
  member.last_rank = held.node_rank;
  member.assignment = std::move(held);
  job_.reassess(member);
  nodes_[member.assignment.node_rank] = &member;
  progress_.reset();
  history_.add_keeper(member);
  send_status(member);
  if (--absent_nodes_ == 0) job_.absent_until = std::max(job_.now, job_.pause_until);
  job_.check_by(job_.now);
}

// Absent nodes may have finished during the server's outage, so their absence is not a failure.
void Attempt::stop_waiting_for_absent() {
  // Start was withheld until now, in case a returning node showed this attempt to be out of date.
  if (!collector_) job_.broadcast(protocol::Start{});
  std::vector<int> absent;
  for (const Member* node : nodes_) {
    if (node->part.is_absent) absent.push_back(node->assignment.node_rank);
  }
  if (!absent.empty()) job_.announce(job_event::NodesAbsent{RankSet::of(absent)});
}

}  // namespace ddprun::coordinator
