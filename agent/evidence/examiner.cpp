#include "agent/evidence/examiner.hpp"

#include <algorithm>

#include "agent/evidence/diagnosis.hpp"
#include "agent/evidence/error_sources.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/net/background.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

constexpr Duration poll_interval = 3ms;
constexpr Duration calm = 8ms;
// Errors that hit every rank mostly come during start-up, when ranks are furthest apart.
constexpr Duration start_up = 30s;
constexpr Duration settling_after_start_up = 50ms;
// An exit that takes longer is reported when it comes.
constexpr Duration wait_for_exit = 50ms;
// An out-of-memory kill explains a death only if it came at most twice this long before.
constexpr Duration baseline_age = 15s;

}  // namespace

Examiner::Examiner(net::EventLoop& loop, std::deque<Worker>& workers, OwnCgroups cgroups,
                   Handlers handlers)
    : loop_(loop),
      workers_(workers),
      cgroups_(std::move(cgroups)),
      handlers_(std::move(handlers)),
      baseline_timer_(loop),
      poll_(loop) {}

void Examiner::begin_watching() {
  workers_started_ = Clock::now();
  refresh_baseline();
  baseline_ = next_baseline_;
}

void Examiner::refresh_baseline() {
  baseline_ = std::exchange(next_baseline_, read_memory_counters(cgroups_));
  baseline_timer_.after(baseline_age, [this] { refresh_baseline(); });
}

void Examiner::examine(bool settle) {
  settling_ = settle && (stage_ == Stage::idle || settling_);
  is_outdated_ = stage_ == Stage::reading;
  if (stage_ != Stage::idle) return;
  stage_ = Stage::waiting;
  baseline_timer_.cancel();
  began_ = last_busy_ = Clock::now();
  poll_.after(0s, [this] {
    handlers_.catch_up();  // a worker cannot be asked before its hello has been read
    for (Worker& worker : workers_) worker.ask_about_exceptions();
    wait_for_calm();
  });
}

void Examiner::cancel() {
  poll_.cancel();
  lifetime_.renew();
}

void Examiner::wait_for_calm() {
  handlers_.catch_up();
  const TimePoint now = Clock::now();
  if (settling_ && std::ranges::any_of(workers_, &Worker::is_busy)) last_busy_ = now;
  const Duration longest =
      began_ - workers_started_ < start_up ? timing::longest_settling : settling_after_start_up;
  const bool is_restless = settling_ && now - last_busy_ < calm && now - began_ < longest;
  if (is_restless ||
      (now - began_ < wait_for_exit && std::ranges::any_of(workers_, &Worker::is_dying))) {
    poll_.after(poll_interval, [this] { wait_for_calm(); });
  } else {
    read_leftovers();
  }
}

// The error files may be on a slow file system.
void Examiner::read_leftovers() {
  stage_ = Stage::reading;
  std::vector<Worker::Files> files;
  files.reserve(workers_.size());
  for (const Worker& worker : workers_) files.push_back(worker.files);
  const auto read = [files, cgroups = cgroups_, baseline = baseline_] {
    Leftovers leftovers;
    for (const Worker::Files& each : files) {
      const std::string recorded = proc::read_file(each.error_file);
      leftovers.recorded_errors.push_back(recorded.empty() ? std::nullopt
                                                           : parse_error_file(recorded));
      leftovers.crash_stacks.push_back(proc::read_file(each.crash_file));
    }
    leftovers.node.oom_kill = oom_kill_between(baseline, read_memory_counters(cgroups));
    leftovers.node.shm = shared_memory();
    return leftovers;
  };
  net::run_in_background(loop_, lifetime_, read,
                         [this](Leftovers leftovers) { report(std::move(leftovers)); });
}

void Examiner::report(Leftovers leftovers) {
  // A worker that failed during the reading may have left something that it missed.
  constexpr Duration longest_rereading = timing::longest_settling + 100ms;
  handlers_.catch_up();
  if (std::exchange(is_outdated_, false) && Clock::now() - began_ < longest_rereading) {
    read_leftovers();
    return;
  }
  std::vector<WorkerReport> reports;
  const TimePoint now = Clock::now();
  for (std::size_t index = 0; index < workers_.size(); ++index) {
    WorkerFacts facts = workers_[index].collect_facts();
    facts.recorded_error = std::move(leftovers.recorded_errors[index]);
    facts.crash_stack = std::move(leftovers.crash_stacks[index]);
    reports.push_back(diagnose(facts, leftovers.node, now));
    workers_[index].last_finding = reports.back().finding;
    workers_[index].is_awaited = reports.back().is_yet_to_answer;
  }
  trim_for_sending(reports);
  stage_ = Stage::idle;
  handlers_.on_examined(std::move(reports));
}

}  // namespace ddprun
