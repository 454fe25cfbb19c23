#pragma once

// How `ddprun top`, `profile` and `debug` look into a running job. A viewer sends an Ask to any one
// agent's control socket, the server passes it to the nodes that it concerns, and their Tells come
// back the same way.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/base/text.hpp"
#include "rendezvous/base/time.hpp"

namespace ddprun::inspection {

// Answered by Figures, after the window.
struct Measure {
  Duration window{};
};

// Answered by Figures and Tracks.
struct Profile {
  Duration length{};
};

// For a rank that has stopped in the debugger. Answered by Attached, and by Screens until it goes
// on.
struct Attach {
  int rows = 0;
  int columns = 0;
};

struct Keys {
  Bytes bytes;
};

// The viewer has gone.
struct Leave {};

using Request = std::variant<Measure, Profile, Attach, Keys, Leave>;

// The server's own answer: this many nodes will answer, each ending with Done.
struct Expect {
  int nodes = 0;
};

// What is absent could not be measured.
struct RankFigures {
  int rank = 0;
  std::string host;
  bool is_alive = false;
  bool is_in_debugger = false;
  std::optional<Duration> step_time;
  bool counts_collectives = false;  // it has shown no steps, so each collective counts as one
  std::optional<int> waiting_percent;
  std::string doing;  // its phase or collective
  int cpu_percent = 0;
  std::uint64_t memory = 0;
  std::optional<int> gpu_percent;
  std::optional<std::uint64_t> gpu_memory;
};

struct Figures {
  std::vector<RankFigures> ranks;
};

// A function's time on a stack. It counts from the request's arrival, which is the same moment on
// every node but for the network's delay, so no two clocks are compared.
struct Slice {
  int function = 0;  // an index into the track's
  Duration from{};
  Duration length{};
};

struct Function {
  std::string name;
  bool is_collective = false;
};

struct Place {
  std::string name;
  Duration time{};
};

// One thread's samples, or the collectives that a rank entered.
struct Track {
  int rank = 0;
  std::string name;
  std::vector<Function> functions;
  std::vector<Slice> slices;  // a caller comes before what it called
  std::vector<Place> places;  // where its time went; only for the main thread
};

struct Attached {
  std::string host;
};

struct Screen {
  Bytes bytes;
};

struct Done {
  std::string problem;
};

using Answer = std::variant<Expect, Figures, Track, Attached, Screen, Done>;

// Says where answers go.
struct Viewer {
  std::uint64_t link = 0;    // of its agent to the server, which fills this in
  std::uint64_t caller = 0;  // at that agent

  bool operator==(const Viewer&) const = default;
};

struct Ask {
  Viewer viewer;
  std::optional<int> rank;  // absent: all
  Request request;
};

struct Tell {
  Viewer viewer;
  Answer answer;
};

}  // namespace ddprun::inspection
