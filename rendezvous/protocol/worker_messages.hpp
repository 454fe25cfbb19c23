#pragma once

// What a worker and its agent say to each other, on the Unix socket that DDPRUN_AGENT_SOCKET
// names. The worker runtime and the Python hook both speak this.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/protocol/messages.hpp"

namespace ddprun::protocol {

inline constexpr const char* agent_socket_variable = "DDPRUN_AGENT_SOCKET";
inline constexpr const char* snapshot_socket_variable = "DDPRUN_SNAPSHOT_SOCKET";

// Comes first, and marks the sender as the rank's training process.
struct Hello {
  int rank = 0;
  int pid = 0;  // for kernels that do not tell the agent
  bool answers_questions = false;
  bool tells_progress = false;
  int stack_signal = 0;  // makes it append its main thread's stack to DDPRUN_CRASH_FILE.stack
  // A short program can be gone before the agent has looked these up.
  std::optional<bool> in_background;
  std::uint64_t stdin_pipe = 0;  // its inode, if stdin is one
};

enum class Blame { unknown, own_fault, lost_peer, timed_out, mismatch };

struct WorkerError {
  std::string summary;
  std::vector<std::string> lines;
  std::vector<std::string> earlier;  // the errors that led to this one, oldest first
  Blame blame = Blame::unknown;      // unknown: the agent goes by the text
  int exit_code = exit_code::failure;
  std::string advice;
  bool is_exit = false;        // the program chose to exit, perhaps on catching this
  bool is_on_stderr = false;   // PyTorch's watchdog saw it, and only prints the details
  bool is_probe = false;       // its wrapper only wanted to know whether it would fail
  bool is_only_child = false;  // so it is no helper, even in the background
};

// The worker is going to exit because of this error.
struct Failing {
  WorkerError error;
  bool position_follows = false;  // unasked, as soon as it has been read
};

// The worker's program has come to its end.
struct Leaving {};

// From the agent: is an exception in flight?
struct Question {};

struct Answer {
  std::optional<WorkerError> in_flight;
  bool caught = false;            // by a clause that does not raise it again
  bool has_left_group = false;    // it has destroyed its process group, and runs on
  bool swallows_sigterm = false;  // JAX would take it for a notice, and wait for all other ranks
};

// The agent's frequent progress query, so answering must be cheap. Answered by Pulse.
struct Poll {};

struct Pulse {
  std::optional<std::int64_t> moves;  // changes when it advances; absent if it has no collectives
  bool may_be_waiting = false;
  std::optional<bool> is_waiting;  // at this instant
  std::optional<Duration> waited;  // total time spent waiting
  bool polls_lock = false;         // so what it prints meanwhile is no sign of work
  int thread = 0;                  // the answering thread, whose work is not the program's

  std::optional<Duration> step_time;  // of its latest steps
  std::int64_t collectives = 0;       // that it has entered
  std::string doing;                  // its phase or collective
};

struct FirstStep {};

// From the agent, for a profile. Answered by RecentCollectives.
struct Recall {};

struct RecentCollectives {
  struct Call {
    std::string name;
    Duration age{};
  };

  std::vector<Call> calls;
};

// Comes instead of Hello, on a connection of its own that stays open until the program goes on.
// Answered by Terminal, once someone has attached.
struct Breakpoint {
  int rank = 0;
  int pid = 0;
  std::string place;
  bool is_post_mortem = false;
  bool takes_interrupt = false;  // it is the main thread, which SIGINT reaches
  std::optional<Duration> framework_timeout;
};

struct Terminal {
  std::string path;  // empty: nobody came, so go on
};

// From the agent, on a suspected stall. Position answers it, and also follows a timeout unasked.
struct Look {};

// Sent unasked during a long wait, because PyTorch's watchdog may end the worker before it can be
// asked. An empty one takes that back.
struct EarlyPosition {
  std::optional<Position> position;
};

// From the processes of `ddprun check`.
struct Conclusion {
  std::string text;  // for stdout
  std::optional<Cause> failure;
};

using WorkerMessage = std::variant<Hello, Failing, Leaving, Question, Answer, Lookup, Posting, Poll,
                                   Pulse, Look, Position, Conclusion, EarlyPosition, Software,
                                   FirstStep, Recall, RecentCollectives, Breakpoint, Terminal>;

}  // namespace ddprun::protocol
