#pragma once

// Schedulers' tools carry streams badly or not at all: pbsdsh gives a task no stdin, and flux run
// stores its output. So a task that one of them starts calls the launcher back over TLS, and
// carries that connection to and from `ddprun --as-node`.

#include <string>
#include <string_view>
#include <vector>

#include "launcher/backends/transport.hpp"

namespace ddprun {

inline constexpr std::string_view call_back_word = "--call-back";

struct ToolCall {
  std::string path;
  std::vector<std::string> words;  // up to and including ddprun's path on the node
  // The connection's key goes to the tool's stdin, unless it goes into its environment, or both
  // ends derive it from the secret in this file.
  bool key_is_in_variable = false;
  std::string secret_path;
  std::string secret;
  std::string advice;     // for when the tool fails
  std::string busy_text;  // a failure with these words is worth another try
  // These two are as in Allocation.
  std::string queued_mark;
  std::vector<int> relayed_signals;
  Duration patience = 60s;
};

// The command that cancels the job which the tool has queued, given its stderr. Empty if none.
std::vector<std::string> cancelling_words(const ToolCall& call, std::string_view errors);

Transport::Factory call_back_transport(const ToolCall& call);

// The task's part, given the words after `call_back_word`. Returns the exit code.
int run_call_back(const std::vector<std::string>& words);

}  // namespace ddprun
