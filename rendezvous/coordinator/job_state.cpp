#include "rendezvous/coordinator/job_state.hpp"

namespace ddprun::coordinator {

void JobState::send(const Member& member, protocol::Message message) {
  if (member.link) actions.emplace_back(Send{{*member.link}, std::move(message)});
}

void JobState::broadcast(protocol::Message message) {
  Send to_all{.message = std::move(message)};
  for (const auto& [token, member] : members) {
    if (member.link) to_all.links.push_back(*member.link);
  }
  actions.emplace_back(std::move(to_all));
}

void JobState::announce(JobEvent event) {
  time_account.note(now - started_at, event);
  broadcast(protocol::Notice{std::move(event)});
}

void JobState::record(JobEvent event) {
  time_account.note(now - started_at, event);
  Send to_keepers{.message = protocol::Notice{std::move(event)}};
  for (const std::string& token : keepers) {
    if (const Member* const member = members.find(token); member != nullptr && member->link)
      to_keepers.links.push_back(*member->link);
  }
  actions.emplace_back(std::move(to_keepers));
}

void JobState::log_arrivals() {
  for (std::string& line : join_log.take_joins()) log(std::move(line));
}

Member& JobState::enrol(LinkId link, JoiningNode joiner) {
  if (members.empty() && !has_started())
    wall_epoch = joiner.join.wall_clock - now.time_since_epoch() / 1ms;
  Member& member = members.add(std::move(joiner), link, now);
  join_log.add_join(member);
  if (std::optional<std::string> warning = access.admit(member)) log(std::move(*warning));
  return member;
}

void JobState::unlink(Member& member) {
  if (!member.link) return;
  close(*member.link);
  members.detach(member);
}

void JobState::withdraw(Member& member) {
  unlink(member);
  pool.remove(member);
  const bool was_lead = member.join.token == console_lead;
  members.remove(member);
  if (was_lead) choose_console_lead();
  check_by(now + announcement_delay());
}

void JobState::reassess(Member& member) {
  std::vector<std::string> names{member.join.token};
  // A launcher replaces a lost agent on the same host, so the replacement inherits the host's
  // failure count. Otherwise a bad host would be retried for ever.
  if (member.is_latecomer && member.join.console_rank) names.push_back(member.join.host);
  pool.remove(member);
  member.suspicion =
      member.lasting_suspicion.empty() ? recovery.suspicion_of(names) : member.lasting_suspicion;
  if (member.join.unfit.empty() && !member.drain) pool.add(member);
}

void JobState::say_if_set_aside(const Member& member) {
  if (!member.objection().empty())
    announce(job_event::NodeSetAside{member.join.host, member.objection()});
}

void JobState::choose_console_lead() {
  if (!may_restart()) return;
  const Member* best = nullptr;
  const auto order = [](const Member& each) {
    return std::pair(!each.is_running && !each.clearing, each.join.console_rank);
  };
  for (const auto& [token, member] : members) {
    if (!member.join.console_rank || member.gone || !member.link) continue;
    if (best == nullptr || order(member) < order(*best)) best = &member;
  }
  if (best == nullptr || best->join.token == console_lead) return;
  console_lead = best->join.token;
  broadcast(protocol::ConsoleLead{});
  send(*best, protocol::ConsoleLead{.is_yours = true});
}

protocol::Waiting JobState::status_of_spare(const Member& member) const {
  const bool is_wanted = node_count < recovery.nodes().max && member.objection().empty();
  return {member.join.host + (is_wanted ? " joins at the next resize" : " waits as a spare"), run,
          server_node, true};
}

Duration JobState::announcement_delay() const {
  return std::clamp<Duration>(expected_nodes * 500us, 500ms, 30s);
}

}  // namespace ddprun::coordinator
