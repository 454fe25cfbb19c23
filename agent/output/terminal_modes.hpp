#pragma once

#include <termios.h>
#include <unistd.h>

namespace ddprun {

// A worker that is killed at a prompt leaves the terminal without echo. This puts it back.
class TerminalModes {
 public:
  TerminalModes() : is_saved_(is_ours() && tcgetattr(STDIN_FILENO, &modes_) == 0) {}

  void restore() const {
    if (is_saved_ && is_ours()) tcsetattr(STDIN_FILENO, TCSANOW, &modes_);
  }

 private:
  // In the background the modes are the shell's business, and in a pipeline perhaps a pager's.
  static bool is_ours() {
    return tcgetpgrp(STDIN_FILENO) == getpgrp() && isatty(STDOUT_FILENO) != 0;
  }

  termios modes_{};
  bool is_saved_;
};

}  // namespace ddprun
