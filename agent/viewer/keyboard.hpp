#pragma once

#include <termios.h>

#include <functional>
#include <optional>
#include <string>

namespace ddprun {

// Whether stdin is a terminal, in whose foreground this process runs.
bool owns_terminal();

// Whether stdin is a pipe that is open and empty, as is srun's in front of a terminal.
bool has_waiting_pipe();

// The next bytes of stdin, which are empty at its end. Nothing once `wanted` gives false. It
// blocks.
std::optional<std::string> read_stdin(const std::function<bool()>& wanted);

// While one lives, every key of stdin's terminal comes as it is typed, Ctrl-C included.
class RawKeyboard {
 public:
  RawKeyboard();
  RawKeyboard(const RawKeyboard&) = delete;
  RawKeyboard& operator=(const RawKeyboard&) = delete;
  ~RawKeyboard();

  // Other readers of stdin must then leave it alone. Any thread may ask.
  static bool is_taken();

 private:
  termios before_{};
  bool is_terminal_;
};

}  // namespace ddprun
