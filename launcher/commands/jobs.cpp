#include "launcher/commands/jobs.hpp"

#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <thread>
#include <utility>

#include <fmt/core.h>

#include "launcher/commands/job_finder.hpp"
#include "launcher/commands/log_reader.hpp"
#include "launcher/commands/printing.hpp"
#include "launcher/options/config_file.hpp"
#include "launcher/options/values.hpp"
#include "launcher/render/job_view.hpp"
#include "launcher/render/verdict_text.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

namespace {

void require_log(const JobView& job, bool is_complete) {
  if (job.nodes.front().has_log) return;
  if (job.history && job.history->is_detached)
    throw std::runtime_error(fmt::format("no node {}has the log of job {}",
                                         is_complete ? "" : "that answered ", job.id));
  throw UsageError(fmt::format(
      "job {} {} in the foreground and keeps no log; a job from --detach or ddprun submit does",
      job.id, job.has_ended() ? "ran" : "runs"));
}

// Returns the job's exit code, if it has ended.
std::optional<int> print_verdict(JobFinder& finder, const JobView& job) {
  const std::optional<JobView> latest = finder.again(job);
  if (!latest || !latest->verdict) return std::nullopt;
  std::fputs(verdict_text(*latest->verdict).c_str(), stderr);
  return latest->verdict->exit_code();
}

}  // namespace

int ps_command(const CommandLine& line) {
  JobFinder finder(line);
  std::vector<JobView> jobs = finder.all();
  std::erase_if(jobs, [&](const JobView& job) {
    return !line.all && job.has_ended() && job.is_only_history && job.history &&
           !job.history->is_detached;
  });
  const int printed =
      print(line.json ? jobs_json(jobs, wall_clock())
                      : jobs_table(jobs, wall_clock(), static_cast<bool>(line.all)));
  return finder.is_complete() ? printed : exit_code::infrastructure;
}

int status_command(const CommandLine& line) {
  JobFinder finder(line);
  const bool redraws = line.watch && !line.json && isatty(STDOUT_FILENO) != 0;
  std::string last_view;
  for (JobView job = finder.one(line.operand);;) {
    if (line.stacks) job.picture = finder.picture_of(job);
    // In a file, the clock alone is no reason for another table.
    const auto describe = line.json ? status_json : status_text;
    JobView timeless = job;
    if (timeless.history && !job.has_ended()) timeless.history->known_until = {};
    const std::string view = describe(timeless, 0);
    const bool has_changed = std::exchange(last_view, view) != view;
    if ((redraws || has_changed) &&
        print((redraws ? "\x1b[H\x1b[J" : "") + describe(job, wall_clock())) != 0) {
      return exit_code::failure;
    }
    if (!line.watch || job.has_ended()) return 0;
    std::this_thread::sleep_for(1s);
    std::optional<JobView> latest = finder.again(job);
    if (!latest && finder.is_complete()) return print("the job has ended\n");
    if (latest) job = std::move(*latest);
  }
}

int logs_command(const CommandLine& line) {
  std::optional<int> rank;
  line.rank.apply_to(rank);
  JobFinder finder(line, true);
  const JobView job = finder.one(line.operand);
  const bool was_complete = finder.is_complete();
  require_log(job, was_complete);
  require_rank(job, rank);
  const bool is_whole = print_logs(
      finder.holders_of(job),
      {.job_id = job.first().job_id, .to_the_end = static_cast<bool>(line.follow)}, rank);
  print_verdict(finder, job);
  return is_whole && (was_complete || std::ssize(job.nodes) == job.first().nodes)
             ? 0
             : exit_code::infrastructure;
}

int attach_command(const CommandLine& line) {
  JobFinder finder(line, true);
  const JobView job = finder.one(line.operand);
  if (job.verdict && job.is_only_history) {
    std::fputs(verdict_text(*job.verdict).c_str(), stderr);
    return job.verdict->exit_code();
  }
  require_log(job, finder.is_complete());
  if (!job.verdict && isatty(STDERR_FILENO) != 0)
    remark(fmt::format("Ctrl-C leaves job {0} running; ddprun stop {0} stops it", job.id));
  print_logs(finder.holders_of(job), {.job_id = job.first().job_id, .to_the_end = true},
             std::nullopt, !job.verdict);
  return print_verdict(finder, job).value_or(exit_code::infrastructure);
}

// Completion must be quick, so no other machine is asked.
int print_job_ids() {
  const auto list = [] {
    std::vector<std::string> ids = JobStore(own_state_directory()).ids();
    for (StoredHistory& stored : load_histories())
      ids.push_back(printable(view_of(std::move(stored.history), false).id));
    ids.emplace_back("last");
    std::ranges::reverse(ids);
    return join(ids, "\n") + "\n";
  };
  return print(net::within(timing::blocked_output, list).value_or("last\n"));
}

void require_rank(const JobView& job, std::optional<int> rank) {
  if (job.first().world_size > 0 && rank >= job.first().world_size)
    throw UsageError(fmt::format("job {} has ranks 0 to {}", job.id, job.first().world_size - 1));
}

int stop_command(const CommandLine& line) {
  JobFinder finder(line);
  const JobView job = finder.one(line.operand, false);
  if (job.verdict) {
    remark(fmt::format("job {} had already ended: it {}", job.id, job.verdict->outcome()));
    return 0;
  }
  if (job.is_only_history)
    throw std::runtime_error(fmt::format("no agent of job {} can be reached from here", job.id));
  for (const DaemonAnswers& answers :
       ask_daemons(finder.holders_of(job), service::Stop{job.first().job_id, job.identity()})) {
    if (!answers.problem.empty()) remark(answers.problem);
  }
  // The job's own timeouts end this wait, unless its agents are frozen.
  TimePoint reminder = Clock::now() + 1s;
  for (Duration pause = 5ms;; pause = std::min<Duration>(2 * pause, 500ms)) {
    const std::optional<JobView> latest = finder.again(job);
    if ((!latest || latest->is_end_unknown) && !finder.is_complete())
      return exit_code::infrastructure;
    if (!latest || latest->has_ended()) break;
    if (latest->has_node_that_is(launcher_link::NodeState::not_answering))
      throw std::runtime_error(
          fmt::format("an agent of job {} does not answer; it will stop when it does", job.id));
    if (Clock::now() >= reminder) {
      remark(fmt::format("waiting for the workers of job {} to end", job.id));
      reminder += 30s;
    }
    std::this_thread::sleep_for(pause);
  }
  remark(fmt::format("job {} has stopped", job.id));
  return 0;
}

}  // namespace ddprun
