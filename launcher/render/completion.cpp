#include <vector>

#include <fmt/core.h>

#include "launcher/options/flags.hpp"
#include "launcher/options/subcommands.hpp"
#include "launcher/render/manual.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// Bash splits "--flag=value" into three words.
constexpr std::string_view bash_template = R"sh(# Completion for ddprun.
_ddprun_jobs() {{
  local id
  COMPREPLY=()
  while IFS= read -r id; do
    [[ $id != "$1"* ]] || COMPREPLY+=("$(printf %q "$id")")
  done < <("${{COMP_WORDS[0]}}" --job-ids 2>/dev/null)
}}
_ddprun() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} flag= at word
  case $COMP_CWORD:${{COMP_WORDS[1]}}:$current in
{subcommands}  esac
  for ((at = 1; at < COMP_CWORD; at++)); do
    word=${{COMP_WORDS[at]}}
    if [[ $word == [=:] || ${{COMP_WORDS[at - 1]}} == : || $at$word == @(1run|1submit) ]]; then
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

std::string zsh_specs(std::span<const Flag> flags) {
  std::string text;
  for (const Flag& flag : flags) {
    std::string rest = fmt::format("[{}]", replaced(flag.help, "'", "'\\''"));
    if (!flag.is_switch())
      rest += fmt::format(":{}:{}", replaced(flag.value, ":", "\\:"), zsh_action(flag));
    text += fmt::format(" \\\n    '--{}{}{}'", flag.name, flag.is_switch() ? "" : "=", rest);
    if (flag.letter != '\0') text += fmt::format(" \\\n    '-{}{}'", flag.letter, rest);
  }
  return text;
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
  std::string subcommands;
  for (const Subcommand& subcommand : all_subcommands()) {
    if (subcommand.starts_job()) continue;
    std::string own;
    for (const Flag& flag : subcommand.flags) own += fmt::format(" --{}", flag.name);
    subcommands += fmt::format(
        "    *:{}:-*) mapfile -t COMPREPLY < <(compgen -W '{}' -- \"$current\") && return ;;\n",
        subcommand.name, own);
    if (contains(subcommand.operand, "JOB"))
      subcommands +=
          fmt::format("    2:{}:*) _ddprun_jobs \"$current\" && return ;;\n", subcommand.name);
  }
  return fmt::format(fmt::runtime(bash_template), fmt::arg("subcommands", subcommands),
                     fmt::arg("with_values", join(with_values, " | ")),
                     fmt::arg("choices", choices), fmt::arg("names", join(names, " ")));
}

std::string zsh_completion() {
  std::string text =
      "#compdef ddprun\n\n_ddprun_jobs() { compadd -V jobs -- ${(f)\"$(ddprun --job-ids "
      "2>/dev/null)\"} }\n\ncase $words[2] in\n";
  for (const Subcommand& subcommand : all_subcommands()) {
    const bool starts_job = subcommand.starts_job();
    text += fmt::format(
        "  {}) shift words; ((CURRENT--)){} ;;\n", subcommand.name,
        starts_job ? ""
                   : "; _arguments" + zsh_specs(subcommand.flags) +
                         (contains(subcommand.operand, "JOB") ? " '*:job:_ddprun_jobs'; return"
                                                              : " '*:operand:_files'; return"));
  }
  return text + "esac\n_arguments -S -A '-*'" + zsh_specs(all_flags()) +
         " '*:program and its arguments:_files'\n";
}

}  // namespace ddprun
