#pragma once

#include <span>
#include <vector>

#include "launcher/options/flags.hpp"

namespace ddprun {

struct Subcommand {
  std::string_view name;
  std::string_view operand;  // empty if it takes none, and in brackets if it may be left out
  std::string_view summary;
  std::vector<Flag> flags;  // empty for those that take a job's options

  bool starts_job() const { return flags.empty(); }
};

std::span<const Subcommand> all_subcommands();

// Null unless the word is one.
const Subcommand* find_subcommand(std::string_view word);

}  // namespace ddprun
