#include "agent/output/live_lines.hpp"

#include "catch.hpp"

using namespace ddprun;

TEST_CASE("ranks share a line without any of them losing or reordering one") {
  LiveLines live;
  live.take(0, 0, "a\nb\na\n", {});
  live.take(1, 0, "b\na\nb\n", {});
  CHECK(live.redraw({24, 80}) == "[0] a\n[0-1] b\n[0-1] a\n[1] b\n");
  live.take(2, 0, "b\n", {});
  CHECK(live.redraw({24, 80}) == "\x1b[3A\r\x1b[J[0-2] b\n[0-1] a\n[1] b\n");
}

TEST_CASE("a line that has scrolled away, or is old, is printed again") {
  LiveLines live;
  live.take(0, 0, "a\nb\nc\nd\n", {});
  live.redraw({3, 80});
  live.take(1, 0, "a\n", {});
  CHECK(live.redraw({3, 80}) == "[1] a\n");
  live.take(2, 0, "a\n", TimePoint() + 1min);
  CHECK(live.redraw({3, 80}) == "[2] a\n");
}

TEST_CASE("a redraw counts the rows of wrapped and wide text") {
  LiveLines live;
  const std::string wide = "\x1b[1m漢字漢字\x1b[0m\n";
  live.take(0, 0, wide, {});
  live.redraw({24, 10});
  live.take(1, 0, wide, {});
  CHECK(live.redraw({24, 10}).starts_with("\x1b[2A"));
}

TEST_CASE("prompts and jumps of the cursor are left alone") {
  LiveLines live;
  CHECK(live.take(0, 0, "a\nname? ", {}) == "name? ");
  CHECK(live.take(0, 0, "\x1b[Hup\n", {}) == "\x1b[Hup\n");
}

TEST_CASE("two ranks' nested bars each keep their rows") {
  LiveLines live;
  for (const char* text :
       {"\router 0", "\n", "\rinner 0", "\x1b[A", "\n\rinner 1\x1b[A", "\router 1"}) {
    for (const int rank : {0, 1}) CHECK(live.take(rank, 0, text, {}).empty());
  }
  CHECK(live.finish({24, 80}) == "[0] outer 1\n[0] inner 1\n[1] outer 1\n[1] inner 1\n");
}
