#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/options/job_spec.hpp"

namespace ddprun {

struct Subcommand;

// All that the user said: a job, or the options of a command that starts none.
struct CommandLine : JobSpec {
  const Subcommand* subcommand = nullptr;
  std::string operand;

  Switch help;
  Switch help_all;
  Switch version;
  LazyOption<read_choice<shells>> completion;

  Switch all;
  Switch watch;
  Switch stacks;
  Switch follow;
  Option<read_number<>> rank;
  Option<read_timeout> seconds;
  TextOption output;

  TextOption listen;
  TextOption metrics;
  TextOption state_dir;
};

using ReadVariable = std::function<std::optional<std::string>(const char* name)>;

}  // namespace ddprun
