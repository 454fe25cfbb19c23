#include "rendezvous/coordinator/recovering.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun::coordinator {

// The next attempt starts once every reachable node has confirmed that its old workers are gone.
Transition Recovering::advance() {
  if (job_.members.empty() || job_.members.is_any_clearing()) return std::nullopt;
  // A server that is about to leave starts nothing.
  if (job_.is_server_leaving) return std::nullopt;
  if (!job_.pool.has_minimum()) return wait_for_nodes();
  short_since_ = never;
  job_.awaits_late_spare = false;
  announced_status_.clear();
  // An elected server has waited for the attempt's nodes already.
  const bool awaits_absent =
      job_.stands_alone && job_.absent_until != never && !job_.pool.is_full();
  if (job_.now < job_.pause_until) {
    job_.check_by(job_.pause_until);
  } else if (job_.members.are_all_linked() && !awaits_absent) {
    return StartAttempt{};
  }
  return std::nullopt;
}

Transition Recovering::wait_for_nodes() {
  const protocol::NodeRange nodes = job_.recovery.nodes();
  short_since_ = std::min(short_since_, job_.now);
  const protocol::Timeouts& timeouts = job_.members.begin()->second.join.terms.timeouts;
  // A one-node job has no other node to wait for.
  Duration patience = nodes.max == 1 ? 0s : timeouts.join;
  if (job_.awaits_late_spare) patience = std::min(patience, timeouts.last_call);
  job_.check_by(short_since_ + patience);
  if (job_.now >= short_since_ + patience) return end_for(shortage_cause(patience));
  std::string status =
      fmt::format("the job needs {}, and has {}; waiting up to {} for more",
                  counted(nodes.min, "node"), job_.pool.size(), duration_text(patience));
  if (status != announced_status_) {
    announced_status_ = std::move(status);
    for (const auto& [token, member] : job_.members) send_status(member);
  }
  return std::nullopt;
}

Cause Recovering::shortage_cause(Duration waited) const {
  const int left = job_.pool.size();
  Cause cause = rendezvous_cause(
      fmt::format("the job needs {}, but {} left{}", counted(job_.recovery.nodes().min, "node"),
                  left == 0 ? "has none" : fmt::format("has only {}", left),
                  waited > 0s ? ", and no other joined within " + duration_text(waited) : ""),
      "start ddprun again on a node that was lost, or on another, with the same options; "
      "--nnodes MIN:MAX lets a job shrink");
  cause.kind = CauseKind::node_lost;
  if (left > 0) cause.evidence.push_back("left: " + job_.pool.hosts());
  for (const auto& [token, member] : job_.members) {
    if (!member.join.unfit.empty())
      cause.evidence.push_back(member.join.host + " is set aside: " + member.join.unfit);
  }
  return cause;
}

void Recovering::send_status(const Member& member) const {
  if (member.clearing) {
    job_.send(member, *member.clearing);
  } else if (member.last_rank || member.join.unfit.empty()) {
    job_.send(member,
              protocol::Waiting{announced_status_, job_.run, job_.server_node, !member.last_rank});
  } else {
    job_.send(member, job_.status_of_spare(member));
  }
}

}  // namespace ddprun::coordinator
