#include "launcher/commands/inspect.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <stdexcept>
#include <string>

#include <fmt/core.h>

#include "agent/process/signals.hpp"
#include "agent/viewer/debug_terminal.hpp"
#include "launcher/commands/inquiry.hpp"
#include "launcher/commands/jobs.hpp"
#include "launcher/commands/printing.hpp"
#include "launcher/options/usage_error.hpp"
#include "launcher/options/values.hpp"
#include "launcher/render/profile_view.hpp"
#include "launcher/render/timeline_page.hpp"
#include "launcher/system/atomic_file.hpp"

namespace ddprun {
namespace {

constexpr Duration time_to_reach_job = 45s;

// It is checked before any work is done for it.
std::string output_path(const CommandLine& line, const JobView& job, const char* ending) {
  std::string name = job.id;
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '-');
  std::string path = line.output ? *line.output : fmt::format("ddprun-{}.{}", name, ending);
  if (const std::string problem = why_unwritable(path); !problem.empty())
    throw UsageError(fmt::format("--output cannot write '{}': {}", path, problem));
  return path;
}

// A pipe cannot take a whole page without waiting.
void write_output(const std::string& path, const std::string& contents) {
  if (path == "/dev/stdout" || path == "-") {
    print(contents);
    return;
  }
  if (const std::string problem = write_atomically(path, contents); !problem.empty())
    throw std::runtime_error(fmt::format("cannot write {}: {}", path, problem));
  remark("wrote " + path);
}

std::optional<int> first_stopped_rank(const JobChannel::Factory& channel, std::optional<int> only) {
  std::optional<int> first;
  for (const inspection::RankFigures& each :
       inquire(channel, only, inspection::Measure{}, time_to_reach_job).ranks) {
    if (each.is_in_debugger) first = std::min(first.value_or(each.rank), each.rank);
  }
  return first;
}

}  // namespace

int timeline_command(const CommandLine& line) {
  const JobView job = JobFinder(line).one(line.operand);
  if (!job.history)
    throw UsageError(fmt::format(
        "job {} has no history: it has yet to start, or its record could not be written", job.id));
  JobHistory history = *job.history;
  if (!history.verdict) history.verdict = job.verdict;
  write_output(output_path(line, job, "html"),
               timeline_page(history, job.id, job.run_time(wall_clock()), !job.has_ended()));
  return 0;
}

int profile_command(const CommandLine& line) {
  std::optional<int> rank;
  Duration length = 5s;
  line.rank.apply_to(rank);
  line.seconds.apply_to(length);
  if (length > 10min) reject(line.seconds.setting(), "at most 10m");
  JobFinder finder(line);
  const JobView job = finder.running(line.operand);
  require_rank(job, rank);
  const std::string path = output_path(line, job, "perfetto.json");
  const Inquiry::Result result = inquire(channel_to(finder, job), rank, inspection::Profile{length},
                                         length + time_to_reach_job);
  if (result.tracks.empty()) throw std::runtime_error("no rank could be sampled");
  write_output(path, perfetto_trace(result.tracks, result.ranks));
  return std::max(print(profile_summary(result.tracks, result.ranks)),
                  result.problems.empty() ? 0 : exit_code::infrastructure);
}

int debug_command(const CommandLine& line) {
  std::optional<int> rank;
  line.rank.apply_to(rank);
  JobFinder finder(line);
  const JobView job = finder.running(line.operand, [&](const JobView& each) {
    try {
      return first_stopped_rank(channel_to(finder, each), rank).has_value();
    } catch (const std::runtime_error&) {
      return false;
    }
  });
  require_rank(job, rank);
  const JobChannel::Factory channel = channel_to(finder, job);
  if (!rank) rank = first_stopped_rank(channel, std::nullopt);
  if (!rank)
    throw UsageError(
        fmt::format("no rank of job {0} has stopped at a breakpoint(); ddprun status {0} --stacks "
                    "shows where they are",
                    job.id));

  survive_failed_writes();
  net::EventLoop loop;
  Console console(loop);
  int code = 0;
  DebugTerminal terminal(loop, console, channel, [&](const std::string& problem) {
    if (!problem.empty()) console.say(problem);
    code = problem.empty() ? 0 : exit_code::failure;
    console.flush(true, [&] { loop.stop(); });
  });
  // The terminal's modes are restored on the way out.
  const net::SignalWatch signals(loop, {SIGTERM, SIGHUP, SIGINT}, [&](int signal) {
    code = exit_code::signal_base + signal;
    loop.stop();
  });
  terminal.offer(*rank);
  loop.run();
  return code;
}

}  // namespace ddprun
