#include "launcher/render/job_view.hpp"

#include <algorithm>
#include <array>
#include <map>

#include <fmt/core.h>

#include "launcher/render/clock_text.hpp"
#include "launcher/render/document.hpp"
#include "launcher/render/history_summary.hpp"
#include "launcher/render/report_file.hpp"
#include "launcher/render/table.hpp"
#include "launcher/render/verdict_text.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {
namespace {

using launcher_link::NodeState;

// A job's state is the first of these that any of its nodes is in.
constexpr auto state_words = std::to_array<std::pair<NodeState, const char*>>(
    {{NodeState::not_answering, "not answering"},
     {NodeState::other_release, "of another release"},
     {NodeState::ending, "ending"},
     {NodeState::restarting, "restarting"},
     {NodeState::starting, "starting"},
     {NodeState::running, "running"},
     {NodeState::spare, "spare"}});

const char* state_word(NodeState state) {
  return std::ranges::find(state_words, state, [](auto& each) { return each.first; })->second;
}

// The server's verdict is every node's. Without it, a failure anywhere outweighs a success.
Verdict verdict_of(const std::vector<service::Job>& nodes) {
  std::optional<Verdict> best;
  for (const service::Job& node : nodes) {
    const std::optional<launcher_link::Ended>& ended = node.record.ended;
    if (ended && ended->is_shared) return ended->verdict;
    if (ended && (!best || best->succeeded())) best = ended->verdict;
  }
  const auto silent =
      std::ranges::find_if(nodes, [](const service::Job& node) { return !node.record.ended; });
  if (best && (!best->succeeded() || silent == nodes.end())) return *best;
  const launcher_link::NodeStatus& status = silent->record.status;
  const NodeEvidence lost{
      .node_rank = status.node_rank, .host = status.host, .how_lost = "left no verdict"};
  return {.causes = {lost_nodes_cause({&lost})}, .nodes = status.nodes};
}

// Merges every node's lost output, since a node may lose some after the verdict was shared.
Verdict with_missing_output(Verdict verdict, const std::vector<service::Job>& nodes) {
  for (const service::Job& node : nodes) {
    if (!node.record.ended) continue;
    for (const MissingOutput& each : node.record.ended->verdict.missing)
      add_missing(verdict.missing, each);
  }
  return verdict;
}

std::string distinct_id(const std::string& id, const std::string& identity) {
  constexpr std::size_t distinct = 6;
  return identity.empty() ? id : id + "-" + identity.substr(0, distinct);
}

std::string hosts_of(const JobView& job) {
  constexpr std::size_t most = 4;
  std::vector<std::string> hosts;
  for (const service::Job& node : job.nodes) {
    if (hosts.size() < most) hosts.push_back(node.record.status.host);
  }
  if (job.is_only_history && job.history && !job.history->hosts.empty()) {
    hosts = job.history->hosts;
    hosts.resize(std::min(hosts.size(), most));
  }
  if (job.is_only_history && job.history && job.history->hosts.empty() &&
      !job.history->addresses.empty()) {
    hosts.clear();
    for (const NodeAddress& node : job.history->addresses) {
      if (hosts.size() < most) hosts.push_back(node.host);
    }
  }
  const auto others = job.first().nodes - std::ssize(hosts);
  return join(hosts, ",") + (others > 0 ? fmt::format("+{}", others) : "");
}

Document job_document(const JobView& job, std::int64_t now) {
  if (job.verdict) return Document::parse(report_json(*job.verdict, job.id));
  Document workers = Document::array();
  for (const service::Job& node : job.nodes) {
    const launcher_link::NodeStatus& status = node.record.status;
    for (const launcher_link::RankStatus& rank : status.ranks) {
      workers.push_back({{"rank", rank.rank},
                         {"node_rank", status.node_rank},
                         {"host", status.host},
                         {"gpu", or_null(rank.gpu)},
                         {"pid", rank.pid},
                         {"state", rank.state},
                         {"last_output", rank.last_output}});
    }
  }
  return {
      {"version", 1},
      {"job_id", job.id},
      {"outcome", nullptr},
      {"state", job.state()},
      {"nodes", job.first().nodes},
      {"ranks", job.first().world_size},
      {"seconds", job.run_time(now) / 1s},
      {"started_at", timestamp_text(job.started_at())},
      {"ended_at", nullptr},
      {"seconds_lost", job.history ? seconds_of(job.history->time.lost(job.run_time(now))) : 0.0},
      {"user", job.nodes.front().record.user},
      {"command", job.first().command},
      {"workers", workers}};
}

}  // namespace

const launcher_link::NodeStatus& JobView::first() const {
  const auto knowing = std::ranges::find_if(
      nodes, [](const service::Job& node) { return node.record.status.world_size > 0; });
  return (knowing == nodes.end() ? nodes.front() : *knowing).record.status;
}

Duration JobView::run_time(std::int64_t now) const {
  constexpr std::int64_t ten_years = std::int64_t{3650} * 86400 * 1000;
  const Duration known = history ? history->known_until : Duration();
  if (verdict) return verdict->elapsed;
  return is_end_unknown
             ? known
             : std::max<Duration>(known,
                                  std::clamp<std::int64_t>(now - started_at(), 0, ten_years) * 1ms);
}

bool JobView::has_node_that_is(NodeState state) const {
  return std::ranges::any_of(nodes, [&](const service::Job& node) {
    return node.is_running && !node.record.ended && node.record.status.state == state;
  });
}

std::string JobView::state() const {
  if (verdict) return verdict->outcome();
  if (is_end_unknown) return "unknown";
  // The job may be going on without a node that has ended.
  for (const auto& [state, word] : state_words) {
    if (has_node_that_is(state)) return word;
  }
  return "ending";
}

std::vector<JobView> group_jobs(std::vector<service::Job> parts) {
  std::ranges::stable_sort(parts, {},
                           [](const service::Job& part) { return part.record.status.node_rank; });
  std::map<std::pair<std::string, std::string>, std::vector<service::Job>> by_launch;
  for (service::Job& part : parts) {
    std::vector<service::Job>& nodes =
        by_launch[{part.record.status.job_id, part.record.identity()}];
    nodes.push_back(std::move(part));
  }
  std::vector<JobView> jobs;
  std::map<std::string, int> running;
  for (auto& [launch, nodes] : by_launch) {
    JobView& job = jobs.emplace_back(JobView{launch.first, std::move(nodes)});
    for (service::Job& node : job.nodes) {
      std::optional<JobHistory> history = parse_history(std::exchange(node.history, {}));
      if (history && (!job.history || history->attempts.size() > job.history->attempts.size()))
        job.history = std::move(history);
    }
    if (std::ranges::none_of(job.nodes, &service::Job::is_running)) {
      Verdict& verdict = job.verdict.emplace(with_missing_output(verdict_of(job.nodes), job.nodes));
      // The first release's records have only the start of each node.
      if (verdict.started_at == 0 && verdict.nodes > 0) verdict.started_at = job.started_at();
    }
    running[job.id] += job.verdict ? 0 : 1;
  }
  for (JobView& job : jobs) {
    if (!job.verdict && (job.id == protocol::no_job_id || running[job.id] > 1))
      job.id = distinct_id(job.id, job.identity());
  }
  std::ranges::stable_sort(jobs, {}, [](const JobView& job) { return job.first().began; });
  return jobs;
}

JobView view_of(JobHistory history, bool is_running) {
  const JobHistory::Attempt last =
      history.attempts.empty() ? JobHistory::Attempt() : history.attempts.back();
  const launcher_link::NodeStatus status{
      .job_id = history.job_id,
      .run = history.run,
      .host = history.host,
      .nodes = std::max(last.nodes, history.verdict ? history.verdict->nodes
                                                    : static_cast<int>(history.addresses.size())),
      .world_size = history.verdict ? history.verdict->ranks : last.ranks,
      .state = history.attempts.empty() ? NodeState::starting : NodeState::ending,
      .command = history.command,
      .began = history.started_at / 1000};
  JobView job{
      .id = history.job_id == protocol::no_job_id ? distinct_id(history.job_id, history.identity())
                                                  : history.job_id,
      .nodes = {{.record = {.status = status, .user = history.user, .launch = history.launch},
                 .is_running = is_running,
                 .has_log = false}},
      .verdict = history.verdict,
      .is_only_history = true,
      .is_end_unknown = !history.verdict && !is_running};
  job.history = std::move(history);
  return job;
}

std::string jobs_table(const std::vector<JobView>& jobs, std::int64_t now, bool with_starts) {
  Rows rows{{"JOB", "STATE", "USER", "TIME", "RANKS", "NODES", "COMMAND"}};
  for (const JobView& job : jobs) {
    rows.push_back({job.id, job.state(), job.nodes.front().record.user,
                    duration_text(job.run_time(now)), std::to_string(job.first().world_size),
                    hosts_of(job), printable(job.first().command, 60)});
    if (with_starts)
      rows.back().insert(rows.back().begin() + 3, local_time_text(job.started_at(), "%F %R"));
  }
  if (with_starts) rows.front().insert(rows.front().begin() + 3, "STARTED");
  return aligned(rows);
}

std::string status_text(const JobView& job, std::int64_t now) {
  Rows rows{{"RANK", "NODE", "GPU", "PID", "STATE", "LAST OUTPUT"}};
  for (const service::Job& node : job.nodes) {
    const launcher_link::NodeStatus& status = node.record.status;
    if (status.ranks.empty())
      rows.push_back(
          {"", status.host, "", "", node.is_running ? state_word(status.state) : "gone", ""});
    for (const launcher_link::RankStatus& rank : status.ranks) {
      rows.push_back({std::to_string(rank.rank), status.host, rank.gpu, std::to_string(rank.pid),
                      rank.state, rank.last_output});
    }
  }
  std::string picture;
  for (const std::string& line : job.picture) picture += printable(line, 2 * max_line_bytes) + "\n";
  const std::string history =
      job.history ? history_summary(*job.history, job.run_time(now), !job.has_ended()) : "";
  return fmt::format("job {}: {}, {}: {}\n{}{}{}", printable(job.id), printable(job.state()),
                     duration_text(job.run_time(now)), printable(job.first().command),
                     job.is_only_history ? "" : aligned(rows), history,
                     job.verdict ? verdict_text(*job.verdict) : picture);
}

std::string status_json(const JobView& job, std::int64_t now) {
  Document document = job_document(job, now);
  if (!job.picture.empty()) document["stacks"] = job.picture;
  return pretty(document);
}

std::string jobs_json(const std::vector<JobView>& jobs, std::int64_t now) {
  Document documents = Document::array();
  for (const JobView& job : jobs) documents.push_back(job_document(job, now));
  return pretty(documents);
}

}  // namespace ddprun
