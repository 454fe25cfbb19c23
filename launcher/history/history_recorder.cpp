#include "launcher/history/history_recorder.hpp"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "agent/process/proc_fs.hpp"
#include "launcher/history/history_store.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {

// Holds only the latest history, however slow the disk.
struct HistoryRecorder::Queue {
  void drain() {
    std::unique_lock lock(mutex);
    while (!paths.empty()) {
      const std::vector<std::string> targets = std::exchange(paths, {});
      const JobHistory latest = std::move(history);
      busy_since = Clock::now();
      lock.unlock();
      const auto saved = std::ranges::count_if(
          targets, [&](const std::string& path) { return save_history(path, latest); });
      lock.lock();
      has_failed = saved < std::ssize(targets);
    }
    busy_since = never;
    idle.notify_all();
  }

  std::mutex mutex;
  std::condition_variable idle;
  JobHistory history;
  std::vector<std::string> paths;
  TimePoint busy_since = never;
  bool has_failed = false;
};

// Looking the user up by number could wait for a directory service.
JobHistory heading_of(const AgentConfig& config) {
  return {.job_id = config.rendezvous.job_id,
          .run = random_hex(8),
          .command = config.command_text,
          .user = printable(environment_variable("USER").value_or(""), 64),
          .started_at = wall_clock(),
          .host = config.host,
          .pid = getpid(),
          .pid_started = proc::stat_of(getpid()).value_or(proc::Stat{}).start_time};
}

HistoryRecorder::HistoryRecorder(JobHistory heading, HistoryBuilder::Describe describe,
                                 Places places)
    : builder_(std::move(heading), std::move(describe)),
      places_(std::move(places)),
      queue_(std::make_shared<Queue>()) {}

void HistoryRecorder::save(const Standing& standing) {
  const JobHistory& history = builder_.history();
  const bool has_begun = !history.attempts.empty();
  // The server tells only some nodes all that happens.
  const bool is_worth_saving =
      has_begun || places_.from_the_start || (history.verdict && history.verdict->nodes == 0);
  if (!is_worth_saving) return;
  std::vector<std::string> paths;
  if (places_.in_log_directory && !standing.log_directory.empty())
    paths.push_back(standing.log_directory + history_file_name);
  if (!places_.job_directory.empty()) paths.push_back(places_.job_directory + history_file_name);
  if (places_.in_home && home_path_.empty()) home_path_ = history_path(history);
  if (!home_path_.empty() && (!places_.only_as_lead || standing.console_rank == 0))
    paths.push_back(home_path_);
  if (paths.empty()) return;

  const std::scoped_lock lock(queue_->mutex);
  queue_->history = history;
  queue_->paths = std::move(paths);
  if (queue_->busy_since != never) return;
  try {
    net::run_on_thread([queue = queue_] { queue->drain(); });
    queue_->busy_since = Clock::now();
  } catch (const std::system_error&) {
    queue_->has_failed = true;
  }
}

void HistoryRecorder::finish(const Standing& standing, const Verdict& verdict) {
  builder_.finish(verdict);
  save(standing);
}

// A disk that has already left a write unanswered for that long is not waited for at all.
bool HistoryRecorder::flush() {
  constexpr Duration patience = 1s;
  std::unique_lock lock(queue_->mutex);
  const TimePoint deadline = std::min(queue_->busy_since, Clock::now()) + patience;
  return queue_->idle.wait_until(lock, deadline, [this] { return queue_->busy_since == never; }) &&
         !queue_->has_failed;
}

}  // namespace ddprun
