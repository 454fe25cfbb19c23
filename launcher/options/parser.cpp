#include "launcher/options/parser.hpp"

#include <algorithm>
#include <deque>
#include <map>

#include <fmt/core.h>

#include "launcher/options/flags.hpp"
#include "launcher/options/subcommands.hpp"
#include "launcher/options/usage_error.hpp"

namespace ddprun {
namespace {

using Words = std::deque<std::string>;
using Flags = std::span<const Flag>;
// Only a flag's last value counts, so none is checked until all are known.
using Settings = std::map<const Flag*, Setting>;

std::string take(Words& words) {
  std::string word = std::move(words.front());
  words.pop_front();
  return word;
}

const Subcommand& take_subcommand(Words& words) {
  const Subcommand* const named = words.empty() ? nullptr : find_subcommand(words.front());
  if (named == nullptr) return all_subcommands().front();
  words.pop_front();
  return *named;
}

struct Spelling {
  const Flag* flag = nullptr;
  std::optional<std::string> attached_value;
};

Spelling read_spelling(const std::string& word, Flags known) {
  if (word.starts_with("--")) {
    const std::size_t equals = word.find('=');
    Spelling spelling{&find_flag(word.substr(2, equals - 2), known)};
    if (equals != std::string::npos) spelling.attached_value = word.substr(equals + 1);
    return spelling;
  }
  const auto flag = std::ranges::find(known, word[1], &Flag::letter);
  if (flag == known.end() || (flag->is_switch() && word.size() > 2)) {
    throw UsageError(
        fmt::format("unknown option {}; long options take two dashes (see ddprun --help)", word));
  }
  if (word.size() == 2) return {&*flag};
  return {&*flag, word.substr(word[2] == '=' ? 3 : 2)};
}

void take_options(Words& words, Flags known, Settings& settings, CommandLine& line) {
  while (!words.empty() && words.front().size() > 1 && words.front().starts_with('-')) {
    const std::string word = take(words);
    if (word == "--") break;
    auto [flag, value] = read_spelling(word, known);
    const std::string name = fmt::format("--{}", flag->name);
    if (flag->is_switch() && value) throw UsageError(name + " takes no value");
    if (flag->is_switch()) value = "1";
    if (!value && (words.empty() || words.front().starts_with("--")))
      throw UsageError(fmt::format("{} needs a value: {}", name, flag->value));
    Setting setting{value ? *value : take(words), name};
    if (flag->target.is_at_once) {
      flag->target.set(line, std::move(setting));
    } else {
      settings[flag] = std::move(setting);
    }
  }
}

void add_variables(const ReadVariable& read_variable, Flags known, Settings& settings) {
  for (const Flag& flag : known) {
    for (const std::string& variable : flag.variables()) {
      const std::string value = read_variable(variable.c_str()).value_or("");
      if (!value.empty()) settings.try_emplace(&flag, Setting{value, variable});
    }
  }
}

// Unlike PROGRAM, a subcommand's operand may be followed by options.
void take_operand(Words& words, Settings& settings, CommandLine& line) {
  const Subcommand& subcommand = *line.subcommand;
  const bool has_operand = !words.empty() && !subcommand.operand.empty();
  if (has_operand) {
    line.operand = take(words);
    take_options(words, subcommand.flags, settings, line);
  }
  if (words.empty() && (line.help || has_operand || subcommand.operand.empty() ||
                        subcommand.operand.starts_with('[')))
    return;
  throw UsageError(fmt::format(
      "write: ddprun {0} [options]{2}{1}; to start a program of that name, ddprun run {0}",
      subcommand.name, subcommand.operand, subcommand.operand.empty() ? "" : " "));
}

}  // namespace

CommandLine parse_command_line(const std::vector<std::string>& words,
                               const ReadVariable& read_variable) {
  Words rest(words.begin(), words.end());
  CommandLine line;
  line.subcommand = &take_subcommand(rest);
  const Flags known = line.subcommand->starts_job() ? all_flags() : line.subcommand->flags;
  Settings settings;
  take_options(rest, known, settings, line);
  if (!line.subcommand->starts_job()) take_operand(rest, settings, line);
  // A wrong value must not stand between a user and the help.
  if (line.help || line.help_all || line.version || line.completion) return line;

  add_variables(read_variable, known, settings);
  for (auto& [flag, setting] : settings) flag->target.set(line, std::move(setting));
  // torchrun drops this one too.
  if (rest.size() > 1 && rest[1] == "--") rest.erase(rest.begin() + 1);
  line.program.assign(rest.begin(), rest.end());
  return line;
}

}  // namespace ddprun
