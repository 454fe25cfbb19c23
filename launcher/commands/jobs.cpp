#include "launcher/commands/jobs.hpp"

#include <algorithm>
#include <ctime>
#include <limits>
#include <list>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include <fmt/core.h>

#include "agent/output/console.hpp"
#include "launcher/cli/values.hpp"
#include "launcher/commands/printing.hpp"
#include "launcher/daemon/job_follower.hpp"
#include "launcher/fan_out/daemon_plan.hpp"
#include "launcher/report/job_view.hpp"
#include "launcher/report/verdict_text.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

// The jobs that the daemons know, asked for anew each time.
class JobFinder {
 public:
  explicit JobFinder(const CommandLine& line)
      : daemons_(find_daemons(line, load_config(line), find_installation())) {}

  // Each problem is said once.
  std::vector<JobView> all(const std::string& prefix) {
    std::vector<service::Job> parts;
    std::vector<DaemonAnswers> answers = ask_daemons(daemons_, service::List{prefix});
    is_complete_ = true;
    holders_.clear();
    for (std::size_t at = 0; at < answers.size(); ++at) {
      is_complete_ = is_complete_ && answers[at].problem.empty();
      say_once(answers[at].problem);
      for (service::Message& message : answers[at].messages) {
        if (const auto* const note = std::get_if<service::Note>(&message))
          say_once("on " + daemons_[at].name() + ", " + note->text);
        if (auto* const job = std::get_if<service::Job>(&message)) {
          holders_[{job->record.status.job_id, job->record.identity()}].insert(at);
          parts.push_back(std::move(*job));
        }
      }
    }
    return group_jobs(std::move(parts));
  }

  // Nodes that were started by hand have no identity until they have met.
  std::optional<JobView> again(const JobView& earlier) {
    for (JobView& job : all(earlier.first().job_id)) {
      const bool is_same = job.identity() == earlier.identity() || earlier.identity().empty();
      if (is_same && job.first().job_id == earlier.first().job_id) return std::move(job);
    }
    return std::nullopt;
  }

  // Of several with this id, the one that runs, or else the latest that ran.
  JobView one(const std::string& name, bool may_abbreviate = true) {
    std::vector<JobView> jobs = all(name);
    std::erase_if(jobs,
                  [&](const JobView& job) { return name.empty() || !job.id.starts_with(name); });
    const auto standing = [&](const JobView& job) {
      return std::tuple(job.id == name, !job.verdict, !job.nodes.front().record.never_started(),
                        job.first().began);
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
      throw UsageError(fmt::format("there is no job '{}'; ddprun ps lists them", name));
    std::vector<std::string> ids;
    ids.reserve(jobs.size());
    for (const JobView& job : jobs) ids.push_back(job.id);
    throw UsageError(
        fmt::format("'{}' could mean {}; write the id in full", name, join(ids, ", ")));
  }

  std::vector<Daemon> holders_of(const JobView& job) {
    std::vector<Daemon> found;
    for (const std::size_t at : holders_[{job.first().job_id, job.identity()}])
      found.push_back(daemons_[at]);
    return found;
  }

  // Any one node can have the whole job surveyed.
  std::vector<std::string> picture_of(const JobView& job) {
    if (job.verdict) return {};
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

  bool is_complete() const { return is_complete_; }

 private:
  void say_once(const std::string& text) {
    if (!text.empty() && said_.insert(text).second) remark(text);
  }

  std::vector<Daemon> daemons_;
  std::map<std::pair<std::string, std::string>, std::set<std::size_t>> holders_;
  std::set<std::string> said_;
  bool is_complete_ = true;
};

// Merges the logs of a job's nodes.
class LogReader {
 public:
  LogReader(const std::vector<Daemon>& daemons, const service::Follow& follow,
            std::optional<int> rank)
      : rank_(rank), open_(daemons.size()) {
    for (const Daemon& daemon : daemons) {
      followers_.emplace_back(
          loop_, daemon, follow, std::nullopt,
          JobFollower::Handlers{[this](const tether::Message& message) { show(message); },
                                [this](const std::string& problem) { on_end(problem); }});
    }
    console_.on_room([this] { hold(false); });
    console_.on_failed_write([this](int error) {
      // A reader such as `head` has had enough.
      is_whole_ = is_whole_ && error == EPIPE;
      if (error != EPIPE) remark("cannot write the log: " + error_text(error));
      loop_.stop();
    });
  }

  bool run() {
    loop_.run();
    return is_whole_;
  }

 private:
  void show(const tether::Message& message) {
    const auto* const output = std::get_if<tether::Output>(&message);
    if (output == nullptr || (rank_ && output->source >= 0 && output->source != rank_)) return;
    console_.show(output->stream, output->source, output->label, output->text);
    if (console_.is_full(output->stream)) hold(true);
  }

  void hold(bool is_held) {
    for (JobFollower& follower : followers_) follower.hold(is_held);
  }

  void on_end(const std::string& problem) {
    is_whole_ = is_whole_ && problem.empty();
    if (!problem.empty()) console_.say(problem);
    if (--open_ == 0) console_.finish("", true, [this] { loop_.stop(); });
  }

  net::EventLoop loop_;
  Console console_{loop_};
  std::optional<int> rank_;
  std::list<JobFollower> followers_;
  std::size_t open_;
  bool is_whole_ = true;
};

}  // namespace

int ps_command(const CommandLine& line) {
  JobFinder finder(line);
  const std::vector<JobView> jobs = finder.all("");
  const int printed =
      print((line.is_on("json") ? jobs_json : jobs_table)(jobs, std::time(nullptr)));
  return finder.is_complete() ? printed : exit_code::infrastructure;
}

int status_command(const CommandLine& line) {
  JobFinder finder(line);
  const bool redraws = line.is_on("watch") && !line.is_on("json") && isatty(STDOUT_FILENO) != 0;
  std::string last_view;
  for (JobView job = finder.one(line.program.front());;) {
    if (line.is_on("stacks")) job.picture = finder.picture_of(job);
    // In a file, the clock alone is no reason for another table.
    const auto describe = line.is_on("json") ? status_json : status_text;
    const std::string view = describe(job, 0);
    const bool has_changed = std::exchange(last_view, view) != view;
    if ((redraws || has_changed) &&
        print((redraws ? "\x1b[H\x1b[J" : "") + describe(job, std::time(nullptr))) != 0) {
      return exit_code::failure;
    }
    if (!line.is_on("watch") || job.verdict) return 0;
    std::this_thread::sleep_for(1s);
    std::optional<JobView> latest = finder.again(job);
    if (!latest && finder.is_complete()) return print("the job has ended\n");
    if (latest) job = std::move(*latest);
  }
}

int logs_command(const CommandLine& line) {
  std::optional<int> rank;
  if (const Setting* const setting = line.find("rank"))
    rank = read_integer(*setting, 0, std::numeric_limits<int>::max());
  JobFinder finder(line);
  const JobView job = finder.one(line.program.front());
  const bool was_complete = finder.is_complete();
  if (!job.nodes.front().has_log) {
    throw UsageError(fmt::format(
        "job {} runs in the foreground and keeps no log; a job from ddprun submit does", job.id));
  }
  if (job.first().world_size > 0 && rank >= job.first().world_size) {
    throw UsageError(fmt::format("job {} has ranks 0 to {}", job.id, job.first().world_size - 1));
  }
  const bool is_whole =
      LogReader(finder.holders_of(job),
                {.job_id = job.first().job_id, .to_the_end = line.is_on("follow")}, rank)
          .run();
  if (const std::optional<JobView> latest = finder.again(job); latest && latest->verdict) {
    std::fputs(verdict_text(*latest->verdict).c_str(), stderr);
  }
  return is_whole && (was_complete || std::ssize(job.nodes) == job.first().nodes)
             ? 0
             : exit_code::infrastructure;
}

int stop_command(const CommandLine& line) {
  JobFinder finder(line);
  const JobView job = finder.one(line.program.front(), false);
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
    if (latest->state() == "not answering")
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
