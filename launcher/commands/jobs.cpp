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
#include "launcher/options/values.hpp"
#include "launcher/render/job_view.hpp"
#include "launcher/render/verdict_text.hpp"

namespace ddprun {

int ps_command(const CommandLine& line) {
  JobFinder finder(line);
  const std::vector<JobView> jobs = finder.all("");
  const int printed = print((line.json ? jobs_json : jobs_table)(jobs, std::time(nullptr)));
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
    const std::string view = describe(job, 0);
    const bool has_changed = std::exchange(last_view, view) != view;
    if ((redraws || has_changed) &&
        print((redraws ? "\x1b[H\x1b[J" : "") + describe(job, std::time(nullptr))) != 0) {
      return exit_code::failure;
    }
    if (!line.watch || job.verdict) return 0;
    std::this_thread::sleep_for(1s);
    std::optional<JobView> latest = finder.again(job);
    if (!latest && finder.is_complete()) return print("the job has ended\n");
    if (latest) job = std::move(*latest);
  }
}

int logs_command(const CommandLine& line) {
  std::optional<int> rank;
  line.rank.apply_to(rank);
  JobFinder finder(line);
  const JobView job = finder.one(line.operand);
  const bool was_complete = finder.is_complete();
  if (!job.nodes.front().has_log) {
    throw UsageError(fmt::format(
        "job {} runs in the foreground and keeps no log; a job from ddprun submit does", job.id));
  }
  if (job.first().world_size > 0 && rank >= job.first().world_size) {
    throw UsageError(fmt::format("job {} has ranks 0 to {}", job.id, job.first().world_size - 1));
  }
  const bool is_whole = print_logs(
      finder.holders_of(job),
      {.job_id = job.first().job_id, .to_the_end = static_cast<bool>(line.follow)}, rank);
  if (const std::optional<JobView> latest = finder.again(job); latest && latest->verdict) {
    std::fputs(verdict_text(*latest->verdict).c_str(), stderr);
  }
  return is_whole && (was_complete || std::ssize(job.nodes) == job.first().nodes)
             ? 0
             : exit_code::infrastructure;
}

int stop_command(const CommandLine& line) {
  JobFinder finder(line);
  const JobView job = finder.one(line.operand, false);
  if (job.verdict) {
    remark(fmt::format("job {} had already ended: it {}", job.id, job.verdict->outcome()));
    return 0;
  }
  for (const DaemonAnswers& answers :
       ask_daemons(finder.holders_of(job), service::Stop{job.first().job_id, job.identity()})) {
    if (!answers.problem.empty()) remark(answers.problem);
  }
  // The job's own timeouts end this wait, unless its agents are frozen.
  TimePoint reminder = Clock::now() + 1s;
  for (Duration pause = 5ms;; pause = std::min<Duration>(2 * pause, 500ms)) {
    const std::optional<JobView> latest = finder.again(job);
    if (!latest && !finder.is_complete()) return exit_code::infrastructure;
    if (!latest || latest->verdict) break;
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
