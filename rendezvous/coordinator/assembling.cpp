#include "rendezvous/coordinator/assembling.hpp"

#include <algorithm>
#include <optional>
#include <utility>

namespace ddprun::coordinator {

Transition Assembling::add(const Member& member) {
  const protocol::Join& join = member.join;
  if (auto cause = join.fault ? join.fault : job_.pool.objection(join))
    return end_for(std::move(*cause));
  job_.pool.add(member);
  job_.access.note_program(join);
  if (job_.pool.has_minimum() && last_call_ == never)
    last_call_ = job_.now + join.terms.timeouts.last_call;
  if (job_.pool.is_full() && (!join.terms.may_restart() || job_.now >= job_.pause_until))
    return StartAttempt{};
  if (job_.pool.is_full()) job_.check_by(job_.pause_until);
  // Computing the status visits every node, so large jobs reuse the last announced status.
  constexpr std::size_t crowd = 64;
  job_.send(member, protocol::Waiting{job_.members.size() <= crowd ? job_.pool.status()
                                                                   : announced_status_});
  return std::nullopt;
}

void Assembling::withdraw(Member& member) {
  job_.withdraw(member);
  if (!job_.pool.has_minimum()) last_call_ = never;
}

// A node refused for its job id or version is probably one of this job's, misconfigured. It may be
// a stray, though, so the job fails only if it is still short of nodes after a while.
void Assembling::on_refusal() {
  constexpr Duration benefit_of_doubt = 5s;
  refusal_deadline_ = std::min(refusal_deadline_, job_.now + benefit_of_doubt);
  job_.check_by(refusal_deadline_);
}

Transition Assembling::check_deadlines() {
  if (job_.members.empty()) return std::nullopt;
  const NodePool& pool = job_.pool;
  const auto deadline_of = [](const auto& entry) { return entry.second.join_deadline(); };
  const Member& impatient = std::ranges::min_element(job_.members, {}, deadline_of)->second;
  const TimePoint deadline = impatient.join_deadline();

  if (pool.has_minimum() && (pool.is_full() || job_.now >= std::min(last_call_, deadline))) {
    if (job_.now >= job_.pause_until || !impatient.join.terms.may_restart()) return StartAttempt{};
    job_.check_by(job_.pause_until);
    return std::nullopt;
  }
  if (std::optional<Cause> cause = job_.last_refusal;
      cause && !pool.has_minimum() && job_.now >= std::min(refusal_deadline_, deadline)) {
    cause->evidence.push_back(pool.status());
    return end_for(std::move(*cause));
  }
  if (job_.now >= deadline) return end_for(pool.timeout_cause(impatient.join.terms.timeouts.join));

  job_.check_by(std::min({deadline, last_call_, pool.has_minimum() ? never : refusal_deadline_}));
  if (std::string status = pool.status(); status != announced_status_) {
    announced_status_ = std::move(status);
    job_.broadcast(protocol::Waiting{announced_status_});
  }
  return std::nullopt;
}

void Assembling::send_status(const Member& member) const {
  job_.send(member, protocol::Waiting{job_.pool.status()});
}

}  // namespace ddprun::coordinator
