#include "agent/lifecycle/lifecycle.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/protocol/overloaded.hpp"
#include "rendezvous/protocol/timing.hpp"
#include "rendezvous/verdict/causes.hpp"
#include "rendezvous/verdict/judge.hpp"
#include "rendezvous/verdict/wording.hpp"

namespace ddprun {
namespace {

using namespace lifecycle;

// Waits shorter than these pass without a word.
constexpr Duration quiet_wait = 250ms;
constexpr Duration quiet_teardown = 1s;
constexpr Duration status_reminder = 30s;
// Ranks finish close together, and are reported together.
constexpr Duration finishing_batch = 100ms;
// `timeout` and others signal a process and then its group, which is not a second Ctrl-C.
constexpr Duration signal_echo = 200ms;
// Helpers such as `tee` finish their work once the worker is gone.
constexpr Duration linger_after_success = 1s;
constexpr Duration linger_after_failure = 25ms;

}  // namespace

Lifecycle::Lifecycle(protocol::Join join, std::string server_name, TimePoint now,
                     Duration alarm_delay)
    : join_(std::move(join)),
      server_name_(std::move(server_name)),
      now_(now),
      began_(now),
      last_heard_(now),
      last_status_(now),
      alarm_delay_(alarm_delay) {
  set_status("waiting for " + server_name_);
}

std::vector<Action> Lifecycle::step(Event event, TimePoint now) {
  if (phase_ == Phase::finished) return {};
  if (const Duration absence = overslept(next_wake(), now); absence > 0s) {
    last_heard_ = std::min(now, last_heard_ + absence);
    for (TimePoint* deadline : {&verdict_due_, &phase_deadline_}) {
      if (*deadline != never) *deadline += absence;
    }
  }
  now_ = now;
  std::visit([this](auto& happened) { on(happened); }, event);
  if (phase_ != Phase::finished) check_deadlines();
  return std::exchange(actions_, {});
}

TimePoint Lifecycle::next_wake() const {
  if (phase_ == Phase::finished) return never;
  return std::min({next_heartbeat_, next_status_, report_finished_, verdict_due_, phase_deadline_,
                   explain_wait_, delayed_alarm_, join_deadline(), server_lost_at(),
                   silence_warning_at(), finish_alone_at()});
}

void Lifecycle::on(Connected& connected) {
  connected_ = true;
  connected_at_ = now_;
  link_is_proven_ = false;
  next_heartbeat_ = now_ + timing::heartbeat(join_.timeouts.node);
  join_.dialed_address = std::move(connected.dialed_address);
  join_.hosts_server = connected.hosts_server;
  join_.store_port = connected.store_port;

  protocol::Join join = join_;
  if (phase_ == Phase::joining) {
    link_trouble_ = "it accepts connections but does not answer";
    join.timeouts.join -= now_ - began_;
  } else if (outlives_server()) {
    join.held = assignment_;
    join.running_for = now_ - began_;
  }
  send(std::move(join));
  if (is_supervising()) repeat_state();
}

// Whatever was sent on the last connection may have been lost with it.
void Lifecycle::repeat_state() {
  if (awaits_start_) send(protocol::Ready{});
  for (const protocol::Posting& posting : postings_) send(posting);
  for (const protocol::Lookup& lookup : open_lookups_) send(lookup);
  if (fault_) send(protocol::Fault{*fault_});
  if (stop_) send(protocol::Stop{stop_->signal});
  if (phase_ == Phase::gathering) send(protocol::Alarm{settling_});
  if (evidence_) {
    protocol::Evidence evidence{*evidence_};
    for (WorkerReport& worker : evidence.workers) worker.age += now_ - examined_at_;
    send(std::move(evidence));
  }
  if (!finished_ranks_.empty()) send(protocol::Finished{finished_ranks_});
}

void Lifecycle::on(Disconnected& disconnected) {
  if (std::exchange(link_is_proven_, false)) last_heard_ = now_;
  connected_ = false;
  next_heartbeat_ = never;
  link_trouble_ = std::move(disconnected.reason);
  set_status(fmt::format("waiting for {} ({})", server_name_, link_trouble_));
  if (phase_ == Phase::gathering && settling_) gather(false);
}

void Lifecycle::on(Received& received) {
  last_heard_ = now_;
  link_is_proven_ = true;
  if (std::exchange(warned_of_silence_, false))
    say("the rendezvous server answers again", Say::Topic::server);
  const bool is_undecided = phase_ == Phase::joining || is_supervising();

  std::visit(Overloaded{
                 [&](protocol::Waiting& waiting) { set_status(std::move(waiting.status)); },
                 [&](protocol::Notice& notice) { on(notice); },
                 [&](protocol::Survey& survey) {
                   if (is_supervising()) actions_.emplace_back(std::move(survey));
                 },
                 [&](protocol::Picture& picture) { actions_.emplace_back(std::move(picture)); },
                 [&](protocol::Assignment& assignment) {
                   if (phase_ == Phase::joining) prepare(std::move(assignment));
                 },
                 [&](protocol::Start) {
                   if (std::exchange(awaits_start_, false) && phase_ == Phase::running && !stop_) {
                     actions_.emplace_back(StartWorkers{});
                   }
                 },
                 [&](protocol::Posting& posting) {
                   open_lookups_.erase({posting.rank, posting.key});
                   actions_.emplace_back(Deliver{std::move(posting)});
                 },
                 [&](protocol::Gather request) {
                   if (!is_supervising()) return;
                   gather(request.settle);
                   if (!stop_) verdict_due_ = now_ + request.verdict_within + timing::answer;
                 },
                 [&](Verdict& verdict) {
                   if (!is_undecided) return;
                   verdict_is_shared_ = true;
                   conclude(std::move(verdict));
                 },
                 [&](protocol::Relay relay) {
                   if (relay.signal == SIGKILL) {
                     kill_requested_ = true;
                   } else if (phase_ == Phase::running) {
                     actions_.emplace_back(ForwardSignal{relay.signal});
                   }
                 },
                 [](const auto&) {},
             },
             received.message);
}

void Lifecycle::on(Faulted& faulted) {
  if (phase_ == Phase::joining) {
    conclude({.causes = {join_.fault.value_or(std::move(faulted.cause))}});
  } else if (is_supervising() && !fault_) {
    fault_ = std::move(faulted.cause);
    send(protocol::Fault{*fault_});
    verdict_due_ = std::min(verdict_due_, now_ + timing::answer);
  }
}

void Lifecycle::on(Prepared /*prepared*/) {
  awaits_start_ = true;
  send(protocol::Ready{});
}

// Only a second SIGINT means "now": schedulers send SIGTERM twice and still expect the grace.
void Lifecycle::on(StopSignal stop) {
  if (stop.signal == SIGINT && now_ - first_interrupt_.value_or(now_) >= signal_echo) {
    kill_requested_ = true;
    send(protocol::Relay{SIGKILL});
  }
  if (stop.signal == SIGINT && !first_interrupt_) first_interrupt_ = now_;
  if (stop_ || (phase_ != Phase::joining && !is_supervising())) return;

  stop_ = StopRequest{.signal = stop.signal, .host = join_.host, .at = now_};
  send(protocol::Stop{stop.signal});
  if (phase_ == Phase::joining) {
    conclude({.causes = {stop_cause(*stop_)}});
  } else {
    stop_->node_rank = assignment_.node_rank;
    verdict_due_ = std::min(verdict_due_, now_ + timing::answer);
  }
}

void Lifecycle::on(UserSignal user) {
  if (phase_ != Phase::running) return;
  if (connected_) {
    send(protocol::Relay{user.signal});
  } else {
    actions_.emplace_back(ForwardSignal{user.signal});
  }
}

void Lifecycle::on(WorkerFailed failed) {
  if (phase_ == Phase::running && failed.settle && alarm_delay_ > 0s) {
    delayed_alarm_ = std::min(delayed_alarm_, now_ + alarm_delay_);
  } else {
    raise_alarm(failed.settle);
  }
}

void Lifecycle::raise_alarm(bool settle) {
  if (!is_supervising()) return;
  if (phase_ == Phase::running || (settling_ && !settle)) send(protocol::Alarm{settle});
  if (phase_ == Phase::running) verdict_due_ = std::min(verdict_due_, now_ + timing::answer);
  gather(settle);
}

void Lifecycle::gather(bool settle) {
  settling_ = settle && (phase_ == Phase::running || settling_);
  phase_ = Phase::gathering;
  actions_.emplace_back(Examine{settling_});
}

void Lifecycle::on(WorkerFinished finished) {
  if (!is_supervising()) return;
  finished_ranks_.push_back(finished.rank);
  const bool all = std::ssize(finished_ranks_) == assignment_.workers;
  if (all) all_finished_at_ = now_;
  report_finished_ = std::min(report_finished_, all ? now_ : now_ + finishing_batch);
  on(WorkerChanged{});
}

void Lifecycle::on(WorkerChanged /*changed*/) {
  if (phase_ == Phase::gathering) gather(true);
}

void Lifecycle::on(Examined& examined) {
  if (phase_ != Phase::gathering) return;
  settling_ = false;
  examined_at_ = now_;
  evidence_ = std::move(examined.workers);
  send(protocol::Evidence{*evidence_});
}

void Lifecycle::on(WorkersGone /*gone*/) {
  if (phase_ == Phase::ending)
    sweep(verdict_.stopped() ? linger_after_success : linger_after_failure);
}

void Lifecycle::on(const Swept& swept) {
  if (phase_ != Phase::sweeping) return;
  for (const std::string& survivor : swept.survivors) {
    say(fmt::format("{} on {} could not be killed within {}; it may still hold a GPU", survivor,
                    join_.host, duration_text(timing::unkillable)));
  }
  finish();
}

void Lifecycle::on(protocol::Posting& posting) {
  send(posting);
  postings_.push_back(std::move(posting));
}

void Lifecycle::on(protocol::Lookup& lookup) {
  if (open_lookups_.insert(lookup).second) send(std::move(lookup));
}

void Lifecycle::on(protocol::Conclusion& conclusion) {
  if (!conclusion.text.empty()) actions_.emplace_back(Print{std::move(conclusion.text)});
  if (!conclusion.failure) return;
  Faulted faulted{std::move(*conclusion.failure)};
  on(faulted);
}

void Lifecycle::on(Observed& observed) {
  if (is_supervising()) send(std::move(observed.message));
}

void Lifecycle::on(protocol::Notice& notice) {
  actions_.emplace_back(Say{std::move(notice.text), Say::Topic::job, std::move(notice.details)});
  if (!notice.advice.empty()) say("advice: " + notice.advice, Say::Topic::job);
}

void Lifecycle::prepare(protocol::Assignment assignment) {
  phase_ = Phase::running;
  began_ = now_;
  next_status_ = never;
  join_.resuming = true;
  assignment_ = std::move(assignment);
  actions_.emplace_back(Prepare{assignment_});
}

void Lifecycle::set_status(std::string status) {
  if (phase_ != Phase::joining || join_.fault || status.empty() || status == status_) return;
  const Duration pause = last_status_ == began_ ? quiet_wait : 1s;
  next_status_ = std::max(now_, last_status_ + pause);
  status_ = std::move(status);
}

TimePoint Lifecycle::join_deadline() const {
  if (phase_ != Phase::joining) return never;
  if (join_.fault) return began_ + std::min(timing::tell_latecomers, join_.timeouts.join);
  // A server that is there knows who is missing, so its verdict is the better one.
  return began_ + join_.timeouts.join + (link_is_proven_ ? timing::answer : 0s);
}

TimePoint Lifecycle::server_lost_at() const {
  if (phase_ == Phase::joining || outlives_server()) {
    return connected_ ? std::max(last_heard_, connected_at_) + join_.timeouts.node : never;
  }
  if (!is_supervising()) return never;
  if (link_is_proven_) return last_heard_ + join_.timeouts.node;
  return last_heard_ +
         (phase_ == Phase::gathering ? timing::reconnect_after_failure : timing::reconnect);
}

TimePoint Lifecycle::silence_warning_at() const {
  if (phase_ != Phase::running || warned_of_silence_) return never;
  if (outlives_server() && !link_is_proven_) return last_heard_ + timing::reconnect;
  return last_heard_ + timing::silence_warning(join_.timeouts.node);
}

TimePoint Lifecycle::finish_alone_at() const {
  if (phase_ != Phase::running || !outlives_server() || all_finished_at_ == never) return never;
  return std::max(all_finished_at_, last_heard_) + timing::silence_warning(join_.timeouts.node);
}

void Lifecycle::check_deadlines() {
  const auto is_due = [this](TimePoint& deadline) {
    return now_ >= deadline && std::exchange(deadline, never) != never;
  };
  if (is_due(next_heartbeat_)) {
    send(protocol::Heartbeat{});
    next_heartbeat_ = now_ + timing::heartbeat(join_.timeouts.node);
  }
  if (is_due(delayed_alarm_)) raise_alarm(true);
  if (is_due(report_finished_)) send(protocol::Finished{finished_ranks_});
  if (is_due(next_status_)) {
    const bool is_long = now_ - began_ >= status_reminder;
    say(status_ + (is_long ? fmt::format(" ({} of {})", duration_text(now_ - began_),
                                         duration_text(join_.timeouts.join))
                           : ""),
        link_is_proven_ ? Say::Topic::job : Say::Topic::server);
    last_status_ = now_;
    next_status_ = now_ + status_reminder;
  }
  check_server();
  if (is_due(explain_wait_)) {
    say(fmt::format("{}waiting up to {} for workers to end on {}{}",
                    verdict_.stopped() ? verdict_.causes.front().summary + "; " : "",
                    duration_text(grace_), join_.host,
                    first_interrupt_ ? "; press Ctrl-C again to kill them" : ""));
  }
  if (phase_ == Phase::ending && kill_requested_) {
    sweep(0s);
  } else if (phase_ == Phase::ending && now_ >= phase_deadline_) {
    say(fmt::format("workers on {} did not end within {} ({}); killing them", join_.host,
                    duration_text(grace_),
                    verdict_.stopped() ? "--shutdown-timeout" : "--teardown-timeout"));
    sweep(0s);
  } else if (now_ >= phase_deadline_) {
    say("the keeper process does not answer; some of the job's processes may be left");
    finish();
  }
}

void Lifecycle::check_server() {
  if (now_ >= silence_warning_at()) {
    warned_of_silence_ = true;
    say(outlives_server()
            ? "the rendezvous server is away; the job goes on, but its nodes cannot tell each "
              "other of a failure"
            : fmt::format(
                  "the rendezvous server has been silent for {}; it counts as lost after {} "
                  "(--node-timeout)",
                  duration_text(now_ - last_heard_), duration_text(join_.timeouts.node)),
        Say::Topic::server);
  }
  if (now_ >= join_deadline()) {
    give_up_joining();
  } else if (now_ >= server_lost_at() && (phase_ == Phase::joining || outlives_server())) {
    connected_at_ = now_;
    actions_.emplace_back(Redial{});
  } else if (now_ >= server_lost_at()) {
    decide_alone(NodeFile::Status::lost,
                 link_is_proven_ ? "was silent for " + duration_text(join_.timeouts.node)
                                 : "closed its connection and did not come back");
  } else if (now_ >= verdict_due_) {
    decide_alone(NodeFile::Status::silent, NodeFile{}.how_lost);
  } else if (now_ >= finish_alone_at()) {
    conclude_alone({});
  }
}

void Lifecycle::give_up_joining() {
  conclude({.causes = {join_.fault.value_or(
                rendezvous_cause(fmt::format("could not reach {} within {}: {}", server_name_,
                                             duration_text(join_.timeouts.join), link_trouble_),
                                 "check that ddprun runs on that node with the same endpoint and, "
                                 "if it has a --node-rank, with 0, and that no firewall blocks the "
                                 "port; --join-timeout waits longer"))}});
}

// Nobody elects a leader: each node that misses the server judges from what it has seen itself.
void Lifecycle::decide_alone(NodeFile::Status server_status, std::string how) {
  CaseFile file{.nodes = {{.node_rank = assignment_.node_rank,
                           .host = join_.host,
                           .status = NodeFile::Status::answered,
                           .as_of = examined_at_,
                           .workers = evidence_.value_or(std::vector<WorkerReport>())}},
                .stop = stop_,
                .fault = fault_};
  if (const std::optional<protocol::Peer>& server = assignment_.server_node) {
    file.nodes.push_back({.node_rank = server->node_rank,
                          .host = server->host,
                          .status = server_status,
                          .as_of = last_heard_,
                          .how_lost = std::move(how)});
  }
  Verdict verdict = judge(file).verdict;
  if (!fault_ && verdict.causes.front().kind == CauseKind::node_lost) {
    verdict.consequences =
        "the rendezvous server went with it, and the other nodes stopped their workers";
  }
  conclude_alone(std::move(verdict));
}

void Lifecycle::conclude_alone(Verdict verdict) {
  if (outlives_server())
    say("the rendezvous server is away, so this verdict covers only " + join_.host);
  verdict.elapsed = now_ - began_;
  verdict.nodes = assignment_.node_count;
  verdict.ranks = assignment_.world_size;
  conclude(std::move(verdict));
}

void Lifecycle::conclude(Verdict verdict) {
  verdict_ = std::move(verdict);
  verdict_due_ = report_finished_ = next_status_ = never;
  if (phase_ == Phase::joining) {
    finish();
  } else if (verdict_.succeeded()) {
    sweep(linger_after_success);
  } else {
    const bool stopped = verdict_.stopped();
    phase_ = Phase::ending;
    grace_ = stopped ? join_.timeouts.shutdown : join_.timeouts.teardown;
    phase_deadline_ = now_ + grace_;
    if (grace_ > quiet_teardown) explain_wait_ = now_ + (stopped ? quiet_wait : quiet_teardown);
    actions_.emplace_back(
        AskToEnd{stopped ? verdict_.exit_code() - exit_code::signal_base : SIGTERM, !stopped});
  }
}

void Lifecycle::sweep(Duration linger) {
  phase_ = Phase::sweeping;
  explain_wait_ = never;
  phase_deadline_ = now_ + linger + timing::unkillable + timing::answer;
  actions_.emplace_back(Sweep{linger});
}

void Lifecycle::finish() {
  send(protocol::Bye{});
  phase_ = Phase::finished;
  actions_.emplace_back(Finish{verdict_, verdict_is_shared_});
}

void Lifecycle::send(protocol::Message message) {
  if (connected_) actions_.emplace_back(Send{std::move(message)});
}

}  // namespace ddprun
