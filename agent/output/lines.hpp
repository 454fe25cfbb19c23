#pragma once

// Turning workers' bytes into lines that do not tear. Nothing here does I/O.

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rendezvous/base/time.hpp"

namespace ddprun {

// Holds back one stream's unfinished line.
class LineBuffer {
 public:
  static constexpr std::size_t max_held_bytes = std::size_t{1} << 20;

  // Returns what may be shown: whole lines, and an unfinished one that has a carriage return, as
  // a progress bar does, or that has grown too long. The view lasts until the next call.
  std::string_view feed(std::string_view bytes, TimePoint now);
  std::string_view release();

  // Lets the rest of the current line through as it comes, as typing after a prompt needs.
  void pass_rest_of_line() { is_redrawn_ = true; }

  TimePoint held_since() const { return held_.empty() ? never : held_since_; }

 private:
  std::string held_;
  std::string ready_;
  TimePoint held_since_;
  bool is_redrawn_ = false;  // the current line has had a carriage return
};

// Interleaves several sources' text on one output stream without mixing their lines.
class Screen {
 public:
  // The bytes to write: `text` with `label` at the start of each line, after a line break if
  // another source left its line unfinished. The view lasts until the next call.
  std::string_view compose(int source, std::string_view label, std::string_view text);

  bool is_at_line_start() const { return last_ == '\n'; }
  bool is_mid_line(int source) const { return last_ != '\n' && source_ == source; }
  // The line break that an unfinished line needs before other text; otherwise nothing.
  std::string_view end_line() { return std::exchange(last_, '\n') == '\n' ? "" : "\n"; }

 private:
  std::string composed_;
  int source_ = 0;
  char last_ = '\n';
};

// The end of one stream, kept for the verdict.
class Tail {
 public:
  void feed(std::string_view bytes, TimePoint now);

  // The non-blank lines, made printable, each as a terminal would show it after carriage returns.
  std::vector<std::string> lines() const;
  TimePoint last_written() const { return last_written_; }

 private:
  std::string bytes_;
  TimePoint last_written_;
};

// The lines that contain one of the texts.
std::string lines_containing(std::string_view text, const std::vector<std::string>& filters);

}  // namespace ddprun
