#include "launcher/commands/top.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "launcher/commands/inquiry.hpp"
#include "launcher/commands/printing.hpp"
#include "launcher/render/clock_text.hpp"
#include "launcher/servers/metrics_server.hpp"
#include "launcher/servers/server_host.hpp"
#include "launcher/system/account.hpp"
#include "launcher/system/full_screen.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr inspection::Measure one_look{1s};
constexpr Duration time_for_a_look = 20s;

// Measures a job again and again, until it ends or cannot be reached. Returns why, in that case.
std::string watch_figures(net::EventLoop& loop, const JobChannel::Factory& channel,
                          const Inquiry::Done& show) {
  Inquiry inquiry(loop, channel);
  net::Timer pause(loop);
  std::string ending;
  const net::Callback look = [&] {
    inquiry.ask(std::nullopt, one_look, time_for_a_look, [&](const Inquiry::Result& result) {
      if (result.is_closed) {
        ending = result.problems.empty() ? "the job has ended" : result.problems.front();
        loop.stop();
        return;
      }
      show(result);
      pause.after(result.ranks.empty() ? 1s : 0s, look);
    });
  };
  const net::SignalWatch signals(loop, {SIGINT, SIGTERM, SIGHUP}, [&](int) { loop.stop(); });
  look();
  loop.run();
  return ending;
}

class LiveTable {
 public:
  LiveTable(net::EventLoop& loop, std::string title)
      : loop_(loop), title_(std::move(title)), keys_(loop) {
    draw();
    read_keys();
  }

  void show(const Inquiry::Result& result) {
    lines_ = split(figures_table(result.ranks), '\n');
    status_ = result.ranks.empty()
                  ? "no workers run just now"
                  : counted(std::ssize(result.ranks), "rank") + ", the slowest first";
    if (!result.problems.empty()) status_ += "; " + printable(result.problems.front());
    draw();
  }

 private:
  void draw() {
    constexpr int fixed_rows = 3;
    first_ = std::clamp(
        first_, 1,
        std::max(1, static_cast<int>(lines_.size()) - 1 - (screen_.rows() - fixed_rows)));
    std::vector<std::string> shown{
        title_,
        fmt::format("{}  {}; arrows scroll, q quits", local_time_text(wall_clock(), "%T"), status_),
        lines_.front()};
    shown.insert(shown.end(), lines_.begin() + first_, lines_.end());
    screen_.draw(shown, fixed_rows - 1);
  }

  void read_keys() {
    using enum FullScreen::Key;
    for (FullScreen::Key key = screen_.next_key(); key != none; key = screen_.next_key()) {
      const int rows = key == page_up || key == page_down ? screen_.rows() / 2 : 1;
      if (key == quit) loop_.stop();
      if (key == up || key == page_up) first_ -= rows;
      if (key == down || key == page_down) first_ += rows;
      draw();
    }
    keys_.after(40ms, [this] { read_keys(); });
  }

  net::EventLoop& loop_;
  FullScreen screen_;
  std::string title_;
  std::string status_ = "measuring";
  std::vector<std::string> lines_{""};
  int first_ = 1;
  net::Timer keys_;
};

std::vector<Metric> metrics_of(const JobFigures& ranks) {
  std::vector<Metric> metrics;
  const auto add = [&](std::string_view name, std::string_view help, const auto& value_of) {
    Metric& metric = metrics.emplace_back(Metric{name, help});
    for (const inspection::RankFigures& rank : ranks) {
      if (const std::optional<double> value = value_of(rank); value && rank.is_alive)
        metric.values[fmt::format(R"({{rank="{}"}})", rank.rank)] = *value;
    }
  };
  const auto share = [](std::optional<int> percent) {
    return percent ? std::optional(*percent / 100.0) : std::nullopt;
  };
  add("ddprun_rank_steps_per_second", "Optimiser steps, or else collectives.", step_rate);
  add("ddprun_rank_waiting_ratio", "Share of time spent waiting for other ranks.",
      [&](auto& rank) { return share(rank.waiting_percent); });
  add("ddprun_rank_cpu_cores", "Cores that the rank's processes keep busy.",
      [&](auto& rank) { return share(rank.cpu_percent); });
  add("ddprun_rank_memory_bytes", "Resident memory of the training process.",
      [](auto& rank) { return static_cast<double>(rank.memory); });
  add("ddprun_rank_gpu_ratio", "Share of time in which the rank's GPU runs a kernel.",
      [&](auto& rank) { return share(rank.gpu_percent); });
  add("ddprun_rank_gpu_memory_bytes", "Memory in use on the rank's GPU.",
      [](auto& rank) { return std::optional<double>(rank.gpu_memory); });
  return metrics;
}

std::string export_figures(const Setting& setting, const JobChannel::Factory& channel) {
  constexpr int default_port = 29602;
  const net::Endpoint address = read_listen_address(setting, default_port);
  net::EventLoop loop;
  JobFigures latest;
  const MetricsServer server(loop, net::Listener::tcp(loop, address.host, address.port),
                             [&] { return metrics_of(latest); });
  remark(fmt::format("serving /metrics on {} until the job ends", address.text()));
  return watch_figures(loop, channel,
                       [&](const Inquiry::Result& result) { latest = result.ranks; });
}

std::string show_figures(const JobView& job, const JobChannel::Factory& channel) {
  net::EventLoop loop;
  LiveTable table(loop, printable(fmt::format("job {}: {}", job.id, job.first().command)));
  return watch_figures(loop, channel, std::bind_front(&LiveTable::show, &table));
}

}  // namespace

int top_command(const CommandLine& line) {
  JobFinder finder(line);
  const JobView job = finder.running(line.operand);
  const JobChannel::Factory channel = channel_to(finder, job);
  if (!line.metrics && (line.json || isatty(STDOUT_FILENO) == 0)) {
    const Inquiry::Result result = inquire(channel, std::nullopt, one_look, time_for_a_look);
    return std::max(
        print(line.json ? figures_json(result.ranks, job.id) : figures_table(result.ranks)),
        result.problems.empty() ? 0 : exit_code::infrastructure);
  }
  const std::string ending =
      line.metrics ? export_figures(line.metrics.setting(), channel) : show_figures(job, channel);
  if (!ending.empty()) remark(ending);
  return 0;
}

}  // namespace ddprun
