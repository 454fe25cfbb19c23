#include "agent/inspect/usage_meter.hpp"

#include <unistd.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "agent/observe/work_counters.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr Duration sample_interval = 23ms;  // unlikely to keep step with the program

protocol::Pulse latest_pulse(const Worker& worker) {
  const Registrant* const trainer = worker.trainer();
  return trainer != nullptr && trainer->stream ? trainer->pulse.value_or(protocol::Pulse())
                                               : protocol::Pulse();
}

bool is_measurable(const Worker& worker) { return worker.is_alive() && worker.process.pid() != 0; }

// Of the training process alone, since forked loaders share most of theirs with it.
std::uint64_t memory_of(const Worker& worker) {
  const std::string status = proc::read_file(fmt::format("/proc/{}/status", worker.training_pid()));
  const std::size_t digits = status.find_first_of("0123456789", status.find("\nVmRSS:"));
  return digits == std::string::npos
             ? 0
             : proc::find_number(std::string_view(status).substr(digits), "").value_or(0) << 10;
}

std::uint64_t cpu_ticks_of(const Worker& worker) {
  if (!is_measurable(worker)) return 0;
  return work_of(proc::family_of(worker.process.pid()), worker.training_pid(),
                 latest_pulse(worker).thread)
      .cpu_ticks;
}

}  // namespace

// The server hears each node's report, so a large job's nodes report less often.
UsageMeter::UsageMeter(net::EventLoop& loop, std::deque<Worker>& workers, HealthMonitor& health,
                       int nodes, bool polls, EmitEvent emit)
    : workers_(workers),
      health_(health),
      least_interval_(std::max<Duration>(1s, nodes * 3ms)),
      polls_(polls),
      emit_(std::move(emit)),
      rises_(workers.size()),
      report_timer_(loop),
      sample_timer_(loop) {
  report_later();
}

void UsageMeter::poll() {
  for (Worker& worker : workers_) {
    if (Registrant* const trainer = worker.trainer()) trainer->ask_for_pulse();
  }
}

void UsageMeter::report_later() {
  report_timer_.after(
      std::max(least_interval_, std::min<Duration>((Clock::now() - began_) / 20, 1min)), [this] {
        if (polls_) poll();
        report_timer_.after(sample_interval, [this] { report(); });
      });
}

void UsageMeter::report() {
  job_event::Usage usage;
  for (const Worker& worker : workers_) {
    if (!is_measurable(worker)) continue;
    auto& [older, newer] = rises_.at(worker.facts.local_rank);
    if (const std::int64_t count = latest_pulse(worker).collectives; count != newer.collectives)
      older = std::exchange(newer, {Clock::now(), count});
    usage.step_time = std::max(usage.step_time, step_time_of(worker));
    usage.memory = std::max(usage.memory, memory_of(worker));
    usage.gpu_memory = std::max(
        usage.gpu_memory, health_.reading_of(worker.facts.local_rank).used_memory.value_or(0));
  }
  report_later();
  emit_(lifecycle::Observed{protocol::Notice{usage}});
}

std::optional<Duration> UsageMeter::step_time_of(const Worker& worker) const {
  const protocol::Pulse pulse = latest_pulse(worker);
  const Mark& older = rises_.at(worker.facts.local_rank).front();
  if (pulse.step_time || older.collectives == 0 || pulse.collectives <= older.collectives)
    return pulse.step_time;
  return (Clock::now() - older.at) / (pulse.collectives - older.collectives);
}

// The window opens once the workers have had time to say where they stand.
void UsageMeter::measure(Duration window, Done done) {
  windows_.push_back({.until = Clock::now() + sample_interval + window, .done = std::move(done)});
  if (health_.has_gpus()) health_.look([] {});
  poll();
  if (!sample_timer_.is_set()) sample_timer_.after(sample_interval, [this] { sample(); });
}

void UsageMeter::sample() {
  const TimePoint now = Clock::now();
  for (Window& window : windows_) {
    const bool is_new = window.ranks.empty();
    for (const Worker& worker : workers_) {
      const protocol::Pulse pulse = latest_pulse(worker);
      if (is_new)
        window.ranks.push_back({{now, pulse.collectives, cpu_ticks_of(worker), pulse.waited}});
      if (!pulse.is_waiting) continue;
      // A program that keeps the GIL from the answering thread is not waiting.
      Tally& tally = window.ranks.at(worker.facts.local_rank);
      ++tally.samples;
      tally.waiting += *pulse.is_waiting && worker.trainer()->unanswered_polls == 0 ? 1 : 0;
    }
  }
  windows_.remove_if([&](const Window& window) {
    if (now < window.until) return false;
    inspection::Figures figures;
    for (const Worker& worker : workers_)
      figures.ranks.push_back(figures_of(worker, window.ranks.at(worker.facts.local_rank)));
    window.done(std::move(figures));
    return true;
  });
  if (windows_.empty()) return;
  poll();
  sample_timer_.after(sample_interval, [this] { sample(); });
}

inspection::RankFigures UsageMeter::figures_of(const Worker& worker, const Tally& tally) const {
  constexpr std::size_t longest_name = 60;
  inspection::RankFigures figures{.rank = worker.facts.rank, .is_alive = is_measurable(worker)};
  if (!figures.is_alive) return figures;
  const protocol::Pulse pulse = latest_pulse(worker);
  const Mark& start = tally.start;
  const Duration window = std::max<Duration>(Clock::now() - start.at, 1ms);
  const auto percent = [&](Duration part) {
    return static_cast<int>(100 * std::max(part, Duration()) / window);
  };

  figures.step_time = step_time_of(worker);
  if (const std::int64_t calls = pulse.collectives - start.collectives;
      !pulse.step_time && start.collectives > 0 && calls > (figures.step_time ? 9 : 0))
    figures.step_time = window / calls;
  figures.counts_collectives = figures.step_time && !pulse.step_time;
  if (pulse.waited && start.waited) {
    figures.waiting_percent = std::min(100, percent(*pulse.waited - *start.waited));
  } else if (tally.samples > 0) {
    figures.waiting_percent = 100 * tally.waiting / tally.samples;
  }
  // DDP's collectives start in C++, so no Python call names them.
  const bool is_unnamed = pulse.doing.empty() && pulse.is_waiting.value_or(false);
  figures.doing = is_unnamed ? fmt::format("collective #{}", pulse.collectives)
                             : printable(pulse.doing, longest_name);
  const auto ticks = static_cast<std::int64_t>(cpu_ticks_of(worker) - start.cpu_ticks);
  figures.cpu_percent = percent(ticks * Duration(1s) / sysconf(_SC_CLK_TCK));
  figures.memory = memory_of(worker);
  const GpuReading gpu = health_.reading_of(worker.facts.local_rank);
  figures.gpu_percent = gpu.busy_percent;
  figures.gpu_memory = gpu.used_memory;
  return figures;
}

}  // namespace ddprun
