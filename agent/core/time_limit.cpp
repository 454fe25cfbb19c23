#include "agent/core/time_limit.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/base/formatting.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {

TimeLimit::TimeLimit(net::EventLoop& loop, const AgentConfig& config, std::function<bool()> gains,
                     std::function<void(Cause)> stop)
    : loop_(loop), config_(config), gains_(std::move(gains)), stop_(std::move(stop)), timer_(loop) {
  timer_.after(1s, [this] { ask(); });
}

void TimeLimit::ask() {
  if (gains_()) {
    net::run_in_background(loop_, lifetime_, config_.slurm.time_left,
                           std::bind_front(&TimeLimit::on_answer, this));
  } else {
    timer_.after(5s, [this] { ask(); });
  }
}

// Slurm is asked again when the time has come, since the limit may have been raised.
void TimeLimit::on_answer(std::optional<Duration> left) {
  if (!left) return;
  if (!margin_) margin_ = std::min<Duration>(2 * config_.timeouts.shutdown, *left / 2);
  if (*left > *margin_ + 1s) {
    timer_.after(*left - *margin_, [this] { ask(); });
    return;
  }
  const std::string text =
      fmt::format("the job was stopped {} ahead of Slurm's time limit", duration_text(*left));
  stop_({.kind = CauseKind::stopped,
         .exit_code = exit_code::signal_base + SIGTERM,
         .headline = text,
         .summary = text});
}

}  // namespace ddprun
