#include "worker_runtime/training/progress.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include <fmt/core.h>

namespace ddprun::runtime {
namespace {

int terminal_width() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(std::int64_t total_steps, int steps_per_epoch)
    : total_steps_(total_steps),
      steps_per_epoch_(steps_per_epoch),
      is_terminal_(isatty(STDOUT_FILENO) != 0) {}

void Progress::show(std::int64_t step, float loss) {
  loss_sum_ += loss;
  ++loss_count_;
  const TimePoint now = Clock::now();
  const bool is_last = step == total_steps_;
  const bool is_milestone =
      is_last || last_shown_ == TimePoint() || (!is_terminal_ && step % steps_per_epoch_ == 0);
  if (!is_milestone && now - last_shown_ < (is_terminal_ ? 100ms : 10s)) return;

  const auto epoch_of = [this](std::int64_t some_step) {
    return (some_step - 1) / steps_per_epoch_ + 1;
  };
  std::string text = fmt::format(
      "epoch {}/{}  step {}/{}  loss {:.4f}  {:.1f}s", epoch_of(step), epoch_of(total_steps_), step,
      total_steps_, loss_sum_ / loss_count_, std::chrono::duration<double>(now - started_).count());
  if (is_terminal_) {
    constexpr int widest_text = 56;
    const int width = std::clamp(terminal_width() - widest_text, 5, 40);
    text = fmt::format("\r[{:<{}}] {}", std::string(step * width / total_steps_, '#'), width, text);
    text = text.substr(0, terminal_width()) + "\x1b[K";
  }
  fmt::print("{}{}", text, is_last || !is_terminal_ ? "\n" : "");
  std::fflush(stdout);
  last_shown_ = now;
  loss_sum_ = loss_count_ = 0;
}

}  // namespace ddprun::runtime
