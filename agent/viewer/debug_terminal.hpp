#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "agent/output/console.hpp"
#include "agent/viewer/job_channel.hpp"
#include "agent/viewer/keyboard.hpp"

namespace ddprun {

// Lends this process's terminal to ranks that have stopped in the debugger, one after the other.
class DebugTerminal {
 public:
  // Called when no rank is left, with the reason why the last could not be attached, if so.
  using OnIdle = std::function<void(const std::string& problem)>;

  DebugTerminal(
      net::EventLoop& loop, Console& console, JobChannel::Factory open_channel,
      OnIdle on_idle = [](auto&) {});
  DebugTerminal(const DebugTerminal&) = delete;
  DebugTerminal& operator=(const DebugTerminal&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only a wrong format string would throw
  ~DebugTerminal() { release(); }

  void offer(int rank);
  // For use behind srun, which passes only whole lines, and may have nobody in front of it.
  void work_by_lines(Duration patience) { patience_ = patience; }

 private:
  void attach();
  void on_answer(const inspection::Answer& answer);
  void show(const std::string& bytes);
  void read_keys();
  void on_keys(std::string keys);
  void finish(const std::string& problem);
  void release();

  net::EventLoop& loop_;
  Console& console_;
  JobChannel::Factory open_channel_;
  OnIdle on_idle_;
  std::deque<int> ranks_;  // the first has the terminal, or is about to
  std::unique_ptr<JobChannel> channel_;
  std::optional<RawKeyboard> keyboard_;
  std::optional<Duration> patience_;  // for the first line
  std::string line_;                  // unfinished
  bool is_deserted_ = false;
  net::Timer first_line_{loop_};
  net::Lifetime session_;
};

}  // namespace ddprun
