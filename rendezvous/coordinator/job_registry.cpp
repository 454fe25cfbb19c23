#include "rendezvous/coordinator/job_registry.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

JobRegistry::JobRegistry(Coordinator job) {
  jobs_.try_emplace(next_serial_++, Job{std::move(job)});
}

bool JobRegistry::may_leave() const {
  const Coordinator& only = jobs_.at(0).coordinator;
  return only.is_done() || !only.has_ended();
}

std::vector<coordinator::Action> JobRegistry::step(coordinator::Event event, TimePoint now) {
  if (!observer_) {
    step_job(0, std::move(event), now);
  } else if (const auto* const received = std::get_if<coordinator::Received>(&event)) {
    if (std::exchange(may_have_forgotten_, false)) wary_until_ = now + timing::redial;
    if (const std::optional<Serial> serial = route(*received))
      step_job(*serial, std::move(event), now);
  } else if (const auto* const foreign = std::get_if<coordinator::ForeignJoin>(&event)) {
    dismiss(foreign->link, "",
            Verdict{.causes = {
                        different_version(protocol::version, foreign->version, foreign->address)}});
  } else if (const auto* const closed = std::get_if<coordinator::Closed>(&event)) {
    if (const auto known = by_link_.extract(closed->link); !known.empty()) {
      jobs_.at(known.mapped()).links.erase(closed->link);
      step_job(known.mapped(), std::move(event), now);
    }
  } else {
    std::vector<Serial> due;
    for (auto wake = wakes_.begin(); wake != wakes_.end() && wake->first <= now; ++wake)
      due.push_back(wake->second);
    for (const Serial serial : due) step_job(serial, coordinator::Tick{}, now);
  }
  return std::exchange(actions_, {});
}

std::optional<JobRegistry::Serial> JobRegistry::route(const coordinator::Received& received) {
  const LinkId link = received.link;
  if (const auto known = by_link_.find(link); known != by_link_.end()) return known->second;

  const std::string& job_id = received.envelope.job_id;
  const auto* const join = std::get_if<protocol::Join>(&received.envelope.message);
  if (join == nullptr || is_malformed(*join) || join->is_searching ||
      job_id.size() > protocol::max_job_id_bytes) {
    actions_.emplace_back(coordinator::Close{link});
    return std::nullopt;
  }
  if (join->seeking_rival) {
    dismiss(link, job_id, protocol::Waiting{});  // tells that node 0 to use this server
    return std::nullopt;
  }

  std::optional<Serial> serial;
  if (join->run.empty()) {
    const auto latest = by_id_.find(job_id);
    const bool is_open = latest != by_id_.end() && !jobs_.at(latest->second).coordinator.is_over();
    serial = by_id_[job_id] = is_open ? latest->second : open(job_id);
  } else {
    serial = route_returning(link, job_id, *join);
  }
  if (!serial) return std::nullopt;
  by_link_[link] = *serial;
  jobs_.at(*serial).links.insert(link);
  return serial;
}

std::optional<JobRegistry::Serial> JobRegistry::route_returning(LinkId link,
                                                                const std::string& job_id,
                                                                const protocol::Join& join) {
  const auto ended = std::ranges::find(verdicts_, join.run, [](auto& each) { return each.first; });
  if (ended != verdicts_.end()) {
    dismiss(link, job_id, ended->second);
    return std::nullopt;
  }
  if (const auto running = by_run_.find(join.run); running != by_run_.end()) return running->second;
  const auto latest = by_id_.find(job_id);
  const Coordinator* const other =
      latest == by_id_.end() ? nullptr : &jobs_.at(latest->second).coordinator;
  if (other != nullptr && other->could_take(join)) return latest->second;
  // A spare has no state to rebuild the job from, so it redials until another node has done so.
  if (!join.resume_state || !join.resume_state->held) {
    actions_.emplace_back(coordinator::Close{link});
    return std::nullopt;
  }
  if (!join.terms.may_restart()) return open(job_id);
  // New nodes already waiting under this job id meant to join the returning job.
  if (other != nullptr && !other->has_started() && !other->has_ended()) return latest->second;
  const Serial serial = open(job_id);
  if (other == nullptr || other->has_ended()) by_id_[job_id] = serial;
  return serial;
}

JobRegistry::Serial JobRegistry::open(const std::string& job_id) {
  jobs_.try_emplace(next_serial_, Job{Coordinator(job_id, observer_ != nullptr, wary_until_)});
  return next_serial_++;
}

void JobRegistry::step_job(Serial serial, coordinator::Event event, TimePoint now) {
  Job& job = jobs_.at(serial);
  const bool was_deserted = job.coordinator.is_deserted();
  std::vector<coordinator::Action> actions = job.coordinator.step(std::move(event), now);
  for (coordinator::Action& action : actions) {
    if (auto* const send = std::get_if<coordinator::Send>(&action)) {
      send->job_id = job.coordinator.job_id();
      send->attempt = job.coordinator.attempt();
    } else if (auto* const log = std::get_if<coordinator::Log>(&action)) {
      if (observer_) log->text = "job " + job.coordinator.job_id() + ": " + log->text;
    } else {
      by_link_.erase(std::get<coordinator::Close>(action).link);
      job.links.erase(std::get<coordinator::Close>(action).link);
    }
  }
  // The start of a large job has an action for each node, which is not worth copying.
  if (actions_.empty()) actions_.swap(actions);
  std::ranges::move(actions, std::back_inserter(actions_));
  wakes_.erase({job.wake, serial});
  job.wake = job.coordinator.next_wake();
  wakes_.emplace(job.wake, serial);
  if (!observer_) return;

  observe(serial, job, was_deserted);
  if (job.coordinator.is_done() || job.coordinator.is_deserted()) close(serial);
}

// Tells the observer when a job starts, resumes or ends. A job that runs as soon as its first node
// connects is reported as resumed.
void JobRegistry::observe(Serial serial, Job& job, bool is_resuming) {
  const Coordinator& coordinator = job.coordinator;
  if (job.run != coordinator.run()) {
    job.run = coordinator.run();
    by_run_[job.run] = serial;
    observer_(coordinator.job_id(), is_resuming ? "resumed" : "started");
  }
  if (const Verdict* const verdict = coordinator.verdict();
      verdict != nullptr && !std::exchange(job.has_ended, true)) {
    observer_(coordinator.job_id(), verdict->outcome());
  }
}

void JobRegistry::close(Serial serial) {
  const auto entry = jobs_.extract(serial);
  const Job& job = entry.mapped();
  const Verdict* const verdict = job.coordinator.verdict();
  for (const LinkId link : job.links) {
    by_link_.erase(link);
    actions_.emplace_back(coordinator::Close{link});
  }
  wakes_.erase({job.wake, serial});
  by_run_.erase(job.run);
  const auto latest = by_id_.find(job.coordinator.job_id());
  if (latest != by_id_.end() && latest->second == serial) by_id_.erase(latest);

  if (job.run.empty()) return;
  if (verdict == nullptr) {
    observer_(job.coordinator.job_id(), "forgotten");
    may_have_forgotten_ = true;
  } else if (!verdict->succeeded() || job.coordinator.may_restart()) {
    if (verdicts_.size() == remembered_verdicts) verdicts_.pop_front();
    verdicts_.emplace_back(job.run, *verdict);
  }
}

void JobRegistry::dismiss(LinkId link, const std::string& job_id, protocol::Message last_word) {
  actions_.emplace_back(coordinator::Send{{link}, std::move(last_word), job_id});
  actions_.emplace_back(coordinator::Close{link});
}

}  // namespace ddprun
