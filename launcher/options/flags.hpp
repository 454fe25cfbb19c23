#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "launcher/options/command_line.hpp"

namespace ddprun {

// The member of CommandLine that a flag sets.
struct Target {
  void (*set)(CommandLine&, Setting) = nullptr;
  const OptionText& (*text)(const CommandLine&) = nullptr;  // null for a list
  bool is_at_once = false;  // it is set each time that it is met, not just the last
};

inline constexpr bool at_once = true;

template <auto Member, bool IsAtOnce = false>
inline constexpr Target into{
    [](CommandLine& line, Setting setting) { (line.*Member).set(std::move(setting)); },
    [](const CommandLine& line) -> const OptionText& { return line.*Member; }, IsAtOnce};

// One command-line option.
struct Flag {
  // Oldest first, so that a new flag never takes an abbreviation from an older one.
  enum class Origin { torchrun, ddprun, newer_torchrun, newer };

  std::string_view group;
  std::string_view name;  // without the dashes
  Target target;
  std::string_view value;  // its placeholder, or choices as in "a|b"; empty for a switch
  std::string_view help;
  Origin origin = Origin::ddprun;
  char letter = '\0';

  bool is_switch() const { return value.empty(); }

  // The variables that replace its default, the strongest first.
  std::vector<std::string> variables() const;
};

inline constexpr std::string_view common_group = "Common";

// The one list from which parsing, --help, the man page and shell completion are made.
std::span<const Flag> all_flags();

struct GivenOption {
  const Flag* flag = nullptr;
  Setting setting;
};

// What is set in the spec, by name, except for --env. `set_option` takes one back.
std::vector<GivenOption> given_options(const JobSpec& spec);
// Throws UsageError.
void set_option(CommandLine& line, std::string_view name, Setting setting);

// Takes a name without dashes, with underscores for hyphens or cut to a unique beginning. Throws
// UsageError, with a suggestion if one is near.
const Flag& find_flag(std::string_view spelling, std::span<const Flag> among = all_flags());

}  // namespace ddprun
