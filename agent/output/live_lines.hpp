#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rendezvous/base/time.hpp"

namespace ddprun {

// The bottom of a terminal, which is drawn again as ranks write: a line that several ranks print is
// shown once with all their numbers, and each rank's progress bar keeps a row below the lines.
// Does no I/O.
class LiveLines {
 public:
  struct Size {
    int rows = 0;
    int columns = 0;
  };

  // Takes what it can show from the start of `text`, and returns the rest: a prompt, or whatever
  // moves the cursor other than one row up. `source` tells a rank's two streams apart.
  std::string_view take(int rank, int source, std::string_view text, TimePoint now);
  bool is_crowded() const { return lines_.size() > most_waiting; }

  // Each returns the bytes that bring the terminal up to date.
  std::string redraw(Size size);
  // Makes way for other text. The lines stay as they are, and the bars come back at the next
  // redraw.
  std::string step_aside(Size size);
  // Leaves the bars on the screen too.
  std::string finish(Size size);

  bool has_bars() const { return !bars_.empty(); }

 private:
  static constexpr std::size_t most_waiting = 2000;

  struct Line {
    std::string text;
    std::vector<int> ranks;
    TimePoint at;
  };

  struct Bar {
    std::vector<std::string> rows{""};  // the cursor's, and those below it
    bool is_at_start = false;           // so that new text replaces the row
  };

  struct Row {
    std::string text;
    int height = 1;
  };

  void type(int rank, Bar& bar, std::string_view text);
  std::string take_back_line(int rank);
  void add_line(int rank, std::string text, TimePoint now);
  std::string draw(Size size, bool with_bars);

  std::deque<Line> lines_;                   // those that can still be changed
  std::int64_t settled_ = 0;                 // how many came before them
  std::map<int, std::int64_t> next_lines_;   // by rank, the number of the line after its last
  std::map<std::pair<int, int>, Bar> bars_;  // by rank and source
  std::vector<Row> shown_;
  int columns_ = 0;
};

}  // namespace ddprun
