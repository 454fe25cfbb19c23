#pragma once

#include <string>
#include <string_view>

#include "agent/process/keeper_channel.hpp"
#include "launcher/history/job_history.hpp"
#include "launcher/plan/installation.hpp"
#include "launcher/remote/departure.hpp"

namespace ddprun {

// The first word that makes ddprun wait for a launcher's messages on its stdin.
inline constexpr std::string_view node_word = "--as-node";
inline constexpr std::string_view build_id_word = "--build-id";

// What the script on an ssh host prints while it waits its turn to install ddprun, and to ask for
// it.
inline constexpr std::string_view installing_mark = "\nddprun: installing\n";
inline constexpr std::string_view wanted_mark = "\nddprun: send me\n";

// A child whose stdin and stdout lead to `ddprun --as-node` on a node.
struct LoginCommand {
  Command command;
  std::string first_input;
};

LoginCommand login_command(const NodeAddress& node, const Installation& installation);

// What it means that the child exited before ddprun greeted.
Departure explain_failed_login(const NodeAddress& node, int code, const std::string& last_words);

}  // namespace ddprun
