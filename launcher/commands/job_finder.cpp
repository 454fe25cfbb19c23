#include "launcher/commands/job_finder.hpp"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <stdexcept>
#include <tuple>
#include <variant>

#include <fmt/core.h>

#include "launcher/backends/daemon_plan.hpp"
#include "launcher/commands/printing.hpp"
#include "launcher/daemon/job_listing.hpp"
#include "launcher/options/config_file.hpp"
#include "launcher/options/usage_error.hpp"
#include "launcher/system/account.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

// Before its nodes have met, a job has only its id.
bool is_history_of(const JobHistory& history, const JobView& job) {
  return history.job_id == job.first().job_id &&
         (history.identity() == job.identity() ||
          (history.attempts.empty() && !history.verdict && history.launch.empty() && !job.verdict));
}

// Each question to a Slurm job costs it a step, so only one that is named is asked.
std::set<NodeAddress> nodes_to_ask(const std::vector<StoredHistory>& histories, bool is_named,
                                   bool wants_logs) {
  std::set<NodeAddress> nodes;
  for (const auto& [path, history] : histories) {
    if (history.is_detached ? history.verdict && !wants_logs : history.verdict.has_value())
      continue;
    for (const NodeAddress& node : history.addresses) {
      const bool is_here = history.host == net::host_name();
      const bool is_worth_asking = node.way == NodeAddress::Way::srun
                                       ? is_named && !is_here
                                       : history.is_detached || !is_here || is_being_kept(history);
      if (is_worth_asking && (node.way != NodeAddress::Way::local || is_here)) nodes.insert(node);
    }
  }
  return nodes;
}

// Keeps what a detached job's nodes have told of its end, so that they need not be asked again.
void remember_end(const StoredHistory& stored, const JobView& job) {
  const JobHistory& own = stored.history;
  if (!own.is_detached || own.verdict || !job.verdict) return;
  JobHistory history = job.history.value_or(own);
  std::tie(history.host, history.addresses, history.is_detached, history.verdict) =
      std::tie(own.host, own.addresses, own.is_detached, job.verdict);
  net::within(timing::blocked_output,
              [path = stored.path, history] { return save_history(path, history); });
}

}  // namespace

JobFinder::JobFinder(const ClusterOptions& options, bool wants_logs)
    : shipments_(std::make_shared<Shipments>(find_installation(), std::nullopt)),
      reads_histories_(!options.hosts),
      wants_logs_(wants_logs) {
  daemons_ = find_daemons(options, load_config(options), shipments_->installation());
  if (reads_histories_ && !daemons_.front().in_process)
    daemons_.push_back(daemon_at({}, shipments_));
}

std::vector<StoredHistory> JobFinder::histories_for(const std::string& name) {
  if (!reads_histories_) return {};
  auto histories = net::within(timing::file_system, load_histories);
  if (!histories) {
    say_once(history_folder() + " does not answer, so past jobs are left out");
    reads_histories_ = false;
    return {};
  }
  std::erase_if(*histories,
                [&](const StoredHistory& each) { return !is_meant(each.history.job_id, name); });
  return std::move(*histories);
}

// A node may be reached in two ways, such as through a daemon on this machine.
std::vector<service::Job> JobFinder::ask(const std::vector<Daemon>& daemons,
                                         const std::string& name) {
  std::vector<service::Job> parts;
  std::set<std::tuple<std::string, std::string, std::string>> seen;
  std::vector<DaemonAnswers> answers = ask_daemons(
      daemons, service::List{.job_id = name,
                             .with_history = !name.empty() || daemons.size() > daemons_.size()});
  is_complete_ = true;
  holders_.clear();
  for (std::size_t at = 0; at < answers.size(); ++at) {
    // srun fails once Slurm has ended the job.
    const std::optional<LoginPlan>& login = daemons[at].login;
    is_complete_ = is_complete_ && (answers[at].problem.empty() ||
                                    (login && login->node.way == NodeAddress::Way::srun));
    say_once(answers[at].problem);
    std::set<JobKey> held;
    for (service::Message& message : answers[at].messages) {
      if (const auto* const note = std::get_if<service::Note>(&message))
        say_once("on " + daemons[at].name() + ", " + note->text);
      auto* const job = std::get_if<service::Job>(&message);
      if (job == nullptr || !seen.emplace(job->record.status.host, job->record.status.job_id,
                                          job->record.control_socket)
                                 .second)
        continue;
      const JobKey key{job->record.status.job_id, job->record.identity()};
      if (held.insert(key).second) holders_[key].push_back(daemons[at]);
      parts.push_back(std::move(*job));
    }
  }
  return parts;
}

std::vector<JobView> JobFinder::find(const std::string& name, bool asks_nodes) {
  std::vector<Daemon> daemons = daemons_;
  for (const NodeAddress& node :
       nodes_to_ask(asks_nodes ? histories_for(name) : std::vector<StoredHistory>(), !name.empty(),
                    wants_logs_))
    daemons.push_back(daemon_at(node, shipments_));
  std::vector<JobView> jobs = group_jobs(ask(daemons, name));

  // Read again, since a job that has just ended was no longer there to answer.
  const std::size_t found = jobs.size();
  for (StoredHistory& stored : histories_for(name)) {
    const auto end = jobs.begin() + static_cast<std::ptrdiff_t>(found);
    const auto job =
        std::find_if(jobs.begin(), end, std::bind_front(is_history_of, std::cref(stored.history)));
    if (job == end) {
      const bool is_running = !stored.history.verdict && is_being_kept(stored.history);
      jobs.push_back(view_of(std::move(stored.history), is_running));
      continue;
    }
    if (is_complete_) remember_end(stored, *job);
    if (!job->history) job->history = std::move(stored.history);
  }
  // Beside a site's daemons, this machine is asked only for the sake of the user's histories.
  if (daemons_.size() > 1)
    std::erase_if(jobs,
                  [](const JobView& job) { return !job.nodes.front().has_log && !job.history; });
  std::ranges::stable_sort(jobs, {}, &JobView::started_at);
  return jobs;
}

std::vector<JobView> JobFinder::all() { return find(""); }

// Nodes that were started by hand have no identity until they have met.
std::optional<JobView> JobFinder::again(const JobView& earlier) {
  const bool has_met =
      !earlier.identity().empty() && (!earlier.is_only_history || earlier.first().world_size > 0);
  std::optional<JobView> found;
  for (JobView& job : find(earlier.first().job_id)) {
    if (job.first().job_id != earlier.first().job_id) continue;
    if (job.identity() == earlier.identity()) return std::move(job);
    if (!has_met && job.started_at() >= earlier.started_at()) found = std::move(job);
  }
  return found;
}

// No node is logged in to until it is settled which job is meant.
std::vector<JobView> JobFinder::own_jobs() {
  std::vector<JobView> jobs = find("", false);
  const std::string user = own_user_name();
  std::erase_if(jobs, [&](const JobView& job) {
    return job.nodes.front().has_log && job.nodes.front().record.user != user;
  });
  if (jobs.empty())
    throw UsageError("there is no last job: none of yours runs here, or has left a record");
  return jobs;
}

JobView JobFinder::last() {
  const JobView job = own_jobs().back();
  return again(job).value_or(job);
}

JobView JobFinder::running(const std::string& name,
                           const std::function<bool(const JobView&)>& suits) {
  constexpr int most_asked = 10;
  if (!name.empty()) return one(name);
  const std::vector<JobView> jobs = own_jobs();
  int asked = 0;
  for (auto job = jobs.rbegin(); job != jobs.rend() && asked < most_asked; ++job) {
    if (job->verdict) continue;
    ++asked;
    if (std::optional<JobView> latest = again(*job);
        latest && !latest->has_ended() && suits(*latest))
      return std::move(*latest);
  }
  return last();
}

JobView JobFinder::one(const std::string& name, bool may_abbreviate) {
  if (name == "last") return last();
  if (const std::string path = name.ends_with(".json") ? name : name + history_file_name;
      std::filesystem::is_regular_file(path) && (path == name || contains(name, "/"))) {
    std::optional<JobHistory> history = load_history(path);
    if (!history) throw UsageError(path + " is no job's history, or is of a later release");
    const bool is_running = !history->verdict && is_being_kept(*history);
    return view_of(std::move(*history), is_running);
  }
  std::vector<JobView> jobs = find(name);
  std::erase_if(jobs,
                [&](const JobView& job) { return name.empty() || !job.id.starts_with(name); });
  // A past job does not make a short name ambiguous.
  if (!std::ranges::all_of(jobs, &JobView::is_only_history))
    std::erase_if(jobs, [&](const JobView& job) { return job.is_only_history && job.id != name; });
  const auto standing = [&](const JobView& job) {
    return std::tuple(job.id == name, !job.has_ended(), !job.verdict || job.verdict->nodes > 0,
                      job.started_at());
  };
  const auto best = std::ranges::max_element(jobs, {}, standing);
  const bool is_contested = std::ranges::any_of(
      jobs, [&](const JobView& job) { return job.first().job_id == name && job.id != name; });
  if (best != jobs.end() &&
      ((best->id == name && !is_contested) || (may_abbreviate && jobs.size() == 1)))
    return *best;
  if (!is_complete_ && jobs.empty())
    throw std::runtime_error(fmt::format("no daemon that answered has a job {}", name));
  if (jobs.empty())
    throw UsageError(fmt::format("there is no job '{}'; ddprun ps --all lists them", name));
  std::vector<std::string> ids;
  for (const JobView& job : jobs) {
    if (!job.is_only_history || job.id != name) ids.push_back(job.id);
  }
  throw UsageError(fmt::format("'{}' could mean {}; write the id in full", name, join(ids, ", ")));
}

std::vector<Daemon> JobFinder::holders_of(const JobView& job) {
  return holders_[{job.first().job_id, job.identity()}];
}

// Any one node can request a stack report for the whole job.
std::vector<std::string> JobFinder::picture_of(const JobView& job) {
  if (job.has_ended()) return {};
  for (const Daemon& daemon : holders_of(job)) {
    std::vector<DaemonAnswers> answers = ask_daemons(
        {daemon}, service::List{job.first().job_id, job.identity()}, timing::picture + 10s);
    for (service::Message& message : answers.front().messages) {
      auto* const part = std::get_if<service::Job>(&message);
      if (part != nullptr && !part->record.status.picture.empty())
        return std::move(part->record.status.picture);
    }
  }
  return {"there are no stacks: no agent of the job gave any"};
}

void JobFinder::say_once(const std::string& text) {
  if (!text.empty() && said_.insert(text).second) remark(text);
}

}  // namespace ddprun
