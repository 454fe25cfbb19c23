#include "agent/viewer/keyboard.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>

#include "agent/output/console.hpp"

namespace ddprun {
namespace {

std::atomic<bool> keyboard_is_taken;

}  // namespace

bool owns_terminal() { return is_in_foreground(STDIN_FILENO); }

bool has_waiting_pipe() {
  struct stat status{};
  pollfd readable{.fd = STDIN_FILENO, .events = POLLIN};
  return fstat(STDIN_FILENO, &status) == 0 && S_ISFIFO(status.st_mode) &&
         poll(&readable, 1, 0) == 0;
}

std::optional<std::string> read_stdin(const std::function<bool()>& wanted) {
  constexpr int patience_ms = 200;
  std::array<char, 32768> buffer;
  while (true) {
    pollfd readable{.fd = STDIN_FILENO, .events = POLLIN};
    const bool is_ready = poll(&readable, 1, patience_ms) > 0;
    if (!wanted()) return std::nullopt;
    if (!is_ready) continue;
    const ssize_t size = read(STDIN_FILENO, buffer.data(), buffer.size());
    // A terminal refuses a job in the background, which may yet be brought to the foreground.
    const bool may_change =
        size < 0 && (errno == EAGAIN || (errno == EIO && tcgetpgrp(STDIN_FILENO) > 0));
    if (!may_change) return std::string(buffer.data(), std::max<ssize_t>(size, 0));
    poll(nullptr, 0, patience_ms);
  }
}

RawKeyboard::RawKeyboard() : is_terminal_(tcgetattr(STDIN_FILENO, &before_) == 0) {
  keyboard_is_taken = true;
  termios raw = before_;
  cfmakeraw(&raw);
  raw.c_oflag = before_.c_oflag;
  if (is_terminal_) tcsetattr(STDIN_FILENO, TCSANOW, &raw);
}

RawKeyboard::~RawKeyboard() {
  if (is_terminal_) tcsetattr(STDIN_FILENO, TCSANOW, &before_);
  keyboard_is_taken = false;
}

bool RawKeyboard::is_taken() { return keyboard_is_taken; }

}  // namespace ddprun
