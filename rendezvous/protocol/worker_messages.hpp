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

// Comes first, and marks the sender as the rank's training process.
struct Hello {
  int rank = 0;
  bool answers_questions = false;
};

enum class Blame { unknown, own_fault, lost_peer, timed_out, mismatch };

struct WorkerError {
  std::string summary;
  std::vector<std::string> lines;
  std::vector<std::string> earlier;  // the errors that led to this one, oldest first
  Blame blame = Blame::unknown;      // unknown: the agent goes by the text
  int exit_code = exit_code::failure;
  std::string advice;
  bool is_exit = false;  // the program chose to exit, perhaps on catching this
};

// The worker is going to exit because of this error.
struct Failing {
  WorkerError error;
};

// The worker's program has come to its end.
struct Leaving {};

// From the agent: is an exception in flight?
struct Question {};

struct Answer {
  std::optional<WorkerError> in_flight;
  bool caught = false;  // by a clause that does not raise it again
};

using WorkerMessage = std::variant<Hello, Failing, Leaving, Question, Answer, Lookup, Posting>;

}  // namespace ddprun::protocol
