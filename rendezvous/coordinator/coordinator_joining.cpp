// The coordinator up to the start of the job: who gets in, and how long the others wait.

#include <algorithm>
#include <utility>

#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/coordinator/assignments.hpp"
#include "rendezvous/coordinator/coordinator.hpp"

namespace ddprun {
namespace {

// A node with another job id or version is most likely one of this job's with a mistake, but it
// may be a stray. The job survives it if its own nodes then arrive within this time.
constexpr Duration benefit_of_doubt = 5s;
// Arrivals are announced in batches, so that their cost does not grow with the square of the job.
constexpr Duration announcement_delay = 500ms;

}  // namespace

void Coordinator::on_join(coordinator::Received& received, protocol::Join& join) {
  const LinkId link = received.link;
  const auto known = members_.find(join.token);

  if (is_malformed(join) || links_.contains(link)) {
    on_closed(link);
    actions_.emplace_back(coordinator::Close{link});
  } else if (join.seeking_rival) {
    on_rival(link, join, known == members_.end() && received.envelope.job_id == job_id_);
  } else if (known != members_.end()) {
    rebind(known->second, link);
  } else if (!join.resuming &&
             (is_over() || (join.is_searching && received.envelope.job_id != job_id_))) {
    // It belongs to the next job on this port, or to one on another port, and will redial.
    actions_.emplace_back(coordinator::Close{link});
  } else if (can_resume(join)) {
    resume(link, {std::move(join), std::move(received.addresses)});
  } else if (join.resuming) {
    refuse(link, job_went_on_without(join));
  } else if (received.envelope.job_id != job_id_) {
    refuse_stranger(link, different_job_id(job_id_, received.envelope.job_id, join));
  } else if (!nodes_.empty()) {
    const int count = static_cast<int>(nodes_.size());
    Cause cause = job_is_full(count, join);
    if (const auto objection = lobby_.objection(join)) cause.evidence.push_back(objection->summary);
    refuse_stranger(link, cause);
  } else {
    admit(link, {std::move(join), std::move(received.addresses)});
  }
}

// A node 0 that does not own the endpoint hosts a server of its own, in case NAT leads there, and
// calls the endpoint to see. If this is another node 0's server, they have found each other.
void Coordinator::on_rival(LinkId link, const protocol::Join& join, bool is_another_node) {
  const std::optional<Cause> objection = lobby_.objection(join);
  if (!is_another_node || !objection || verdict_) {
    actions_.emplace_back(coordinator::Close{link});
    return;
  }
  refuse(link, *objection);
  if (is_assembling()) end({.causes = {*objection}});
}

void Coordinator::admit(LinkId link, Applicant applicant) {
  Member& member = members_[applicant.join.token];
  static_cast<Applicant&>(member) = std::move(applicant);
  member.link = link;
  member.last_heard = member.joined_at = now_;
  links_[link] = &member;
  ++present_;
  const protocol::Join& join = member.join;
  if (expected_nodes_ == 0) expected_nodes_ = join.nodes.max;
  check_by(now_ + std::min(announcement_delay, join.timeouts.join));

  if (verdict_) {
    send(member, *verdict_);
  } else if (auto cause = join.fault ? join.fault : lobby_.objection(join)) {
    end({.causes = {std::move(*cause)}});
  } else {
    lobby_.add(member);
    if (lobby_.has_minimum() && last_call_ == never) last_call_ = now_ + join.timeouts.last_call;
    if (lobby_.is_full()) {
      start();
    } else {
      // Working out the status takes a pass over all nodes; in a crowd, the last one will do.
      constexpr std::size_t crowd = 64;
      send(member,
           protocol::Waiting{members_.size() <= crowd ? lobby_.status() : announced_status_});
    }
  }
}

// An agent came back on a new connection, and may have missed anything that was sent before.
void Coordinator::rebind(Member& member, LinkId link) {
  unlink(member);
  member.link = link;
  member.last_heard = now_;
  links_[link] = &member;
  if (verdict_) {
    send(member, *verdict_);
  } else if (nodes_.empty()) {
    send(member, protocol::Waiting{lobby_.status()});
  } else {
    send(member, member.assignment);
    if (inquest_) send(member, gather_message(*inquest_));
  }
}

void Coordinator::refuse(LinkId link, const Cause& cause) {
  actions_.emplace_back(coordinator::Send{{link}, Verdict{.causes = {cause}}});
  actions_.emplace_back(coordinator::Close{link});
}

void Coordinator::refuse_stranger(LinkId link, const Cause& cause) {
  refuse(link, cause);
  const bool is_repeat = stranger_ == cause;
  stranger_ = cause;
  if (!is_repeat && !verdict_) broadcast(protocol::Notice{"refused a node: " + cause.summary});
  if (is_assembling()) {
    stranger_deadline_ = std::min(stranger_deadline_, now_ + benefit_of_doubt);
    check_by(stranger_deadline_);
  }
}

void Coordinator::withdraw(Member& member) {
  unlink(member);
  lobby_.remove(member);
  --present_;
  members_.erase(members_.find(member.join.token));
  if (!lobby_.has_minimum()) last_call_ = never;
  check_by(now_ + announcement_delay);
}

void Coordinator::tend_lobby() {
  if (members_.empty()) return;
  const auto deadline_of = [](const auto& entry) {
    return entry.second.joined_at + entry.second.join.timeouts.join;
  };
  const auto& impatient = *std::ranges::min_element(members_, {}, deadline_of);
  const TimePoint deadline = deadline_of(impatient);

  if (lobby_.has_minimum() && now_ >= std::min(last_call_, deadline)) {
    start();
  } else if (stranger_ && !lobby_.has_minimum() && now_ >= std::min(stranger_deadline_, deadline)) {
    Cause cause = *stranger_;
    cause.evidence.push_back(lobby_.status());
    end({.causes = {std::move(cause)}});
  } else if (now_ >= deadline) {
    end({.causes = {lobby_.timeout_cause(impatient.second.join.timeouts.join)}});
  } else {
    check_by(std::min({deadline, last_call_, lobby_.has_minimum() ? never : stranger_deadline_}));
    if (std::string status = lobby_.status(); status != announced_status_) {
      announced_status_ = std::move(status);
      broadcast(protocol::Waiting{announced_status_});
    }
  }
}

void Coordinator::start() {
  const Lobby::Order order = lobby_.order();
  if (!order.note.empty()) broadcast(protocol::Notice{order.note});
  started_at_ = now_;
  for (protocol::Assignment& assignment : assign(order.nodes)) {
    Member& member = members_.at(order.nodes[assignment.node_rank]->join.token);
    run_ = assignment.run;
    member.assignment = std::move(assignment);
    nodes_.push_back(&member);
    send(member, member.assignment);
  }
}

// No worker starts before every node has passed its checks and node 0 serves the store.
void Coordinator::on_ready(Member& member) {
  // In a resumed job, the others may have started before the server went away.
  if (!stand_ins_.empty() || ready_nodes_ == std::ssize(nodes_)) {
    send(member, protocol::Start{});
  } else if (!std::exchange(member.is_ready, true) && ++ready_nodes_ == std::ssize(nodes_)) {
    broadcast(protocol::Start{});
  }
}

}  // namespace ddprun
