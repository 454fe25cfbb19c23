#pragma once

#include <optional>
#include <string>

namespace ddprun {

// How the ddprun at the other end of a link went away.
struct Departure {
  std::string how;  // completes "the connection was lost: ..."
  std::string advice;
  // Set by a transport whose agents meet and give their verdict without the launcher.
  std::optional<int> exit_code;
  bool was_turned_away = false;  // as by an sshd that has too many logins at once
};

}  // namespace ddprun
