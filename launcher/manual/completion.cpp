#include <vector>

#include <fmt/core.h>

#include "launcher/cli/flags.hpp"
#include "launcher/manual/manual.hpp"
#include "rendezvous/protocol/text.hpp"

namespace ddprun {
namespace {

// Bash splits "--flag=value" into three words.
constexpr std::string_view bash_template = R"sh(# Completion for ddprun.
_ddprun() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} flag= at word
  for ((at = 1; at < COMP_CWORD; at++)); do
    word=${{COMP_WORDS[at]}}
    if [[ $word == [=:] || ${{COMP_WORDS[at - 1]}} == : || $at$word == 1run ]]; then
      continue
    elif [[ $flag ]]; then
      flag=
    elif [[ $word != -* ]]; then
      return # The rest is the program's, and completes as file names.
    else
      case ${{word//_/-}} in {with_values}) flag=${{word//_/-}} ;; esac
    fi
  done
  [[ $current != = ]] || current=
  local words=
  case $flag in
{choices}    '') [[ $current != -* ]] || words='{names}' ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}}
complete -o default -F _ddprun ddprun
)sh";

// Empty unless the flag takes one of a few words.
std::string choices_of(const Flag& flag) {
  const bool has_choices = !flag.is_switch() && lowercase(flag.value) == flag.value;
  return has_choices ? join(split(flag.value, '|'), " ") : "";
}

std::string zsh_action(const Flag& flag) {
  if (flag.value == "FILE") return "_files";
  if (flag.value == "DIR") return "_files -/";
  if (flag.value.starts_with("HOST")) return "_hosts";
  return choices_of(flag).empty() ? " " : "(" + choices_of(flag) + ")";
}

}  // namespace

std::string bash_completion() {
  std::vector<std::string> names;
  std::vector<std::string> with_values;
  std::string choices;
  for (const Flag& flag : all_flags()) {
    const std::string& name = names.emplace_back(fmt::format("--{}", flag.name));
    if (flag.is_switch()) continue;
    with_values.push_back(name);
    if (flag.letter != '\0') with_values.push_back({'-', flag.letter});
    if (!choices_of(flag).empty())
      choices += fmt::format("    {}) words='{}' ;;\n", name, choices_of(flag));
  }
  return fmt::format(fmt::runtime(bash_template), fmt::arg("with_values", join(with_values, " | ")),
                     fmt::arg("choices", choices), fmt::arg("names", join(names, " ")));
}

std::string zsh_completion() {
  std::string text = "#compdef ddprun\n\n_arguments -S -A '-*' \\\n";
  for (const Flag& flag : all_flags()) {
    std::string rest = fmt::format("[{}]", replaced(flag.help, "'", "'\\''"));
    if (!flag.is_switch())
      rest += fmt::format(":{}:{}", replaced(flag.value, ":", "\\:"), zsh_action(flag));
    text += fmt::format("  '--{}{}{}' \\\n", flag.name, flag.is_switch() ? "" : "=", rest);
    if (flag.letter != '\0') text += fmt::format("  '-{}{}' \\\n", flag.letter, rest);
  }
  return text + "  '*:program and its arguments:_files'\n";
}

}  // namespace ddprun
