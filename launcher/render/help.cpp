#include "launcher/render/help.hpp"

#include <utility>

#include <fmt/core.h>

#include "launcher/options/flags.hpp"

namespace ddprun {
namespace {

constexpr std::size_t width = 80;

constexpr std::string_view introduction = R"(Usage: ddprun [options] PROGRAM [ARGS...]
Starts one worker per GPU on each node, and names the cause when the job fails.

Examples:
  ddprun train.py --lr 0.1                               every GPU of this node
  ddprun --hosts gpu01,gpu02 train.py                    two nodes, over ssh
  srun ddprun train.py                                   a Slurm job's nodes
  ddprun --nnodes 2 --nproc-per-node 4 train             demo, in two terminals
)";

std::string describe(const Flag& flag) {
  constexpr std::size_t column = 26;
  std::string usage = flag.letter == '\0' ? "" : fmt::format("-{}, ", flag.letter);
  usage += fmt::format("--{}{}{}", flag.name, flag.is_switch() ? "" : " ", flag.value);
  if (usage.size() >= column) return fmt::format("  {}\n  {:{}}{}\n", usage, "", column, flag.help);
  return fmt::format("  {:{}}{}\n", usage, column, flag.help);
}

}  // namespace

std::string short_help() {
  std::string text = fmt::format("{}\n{}:\n", introduction, common_group);
  std::string_view group = common_group;
  for (const Flag& flag : all_flags()) {
    if (flag.group == common_group) {
      text += describe(flag);
      continue;
    }
    constexpr std::size_t indent = 10;
    const bool starts_group = std::exchange(group, flag.group) != flag.group;
    const std::size_t used = text.size() - text.rfind('\n') - 1;
    if (starts_group || used + flag.name.size() + 3 > width) {
      text += fmt::format("\n{:{}}", starts_group ? fmt::format("{}:", group) : "", indent);
    }
    text += fmt::format(" --{}", flag.name);
  }
  text += "\nCommands: ";
  for (const Subcommand& subcommand : all_subcommands()) {
    if (text.size() - text.rfind('\n') + subcommand.name.size() > width)
      text += fmt::format("\n{:10}", "");
    text += fmt::format(" {}", subcommand.name);
  }
  return text + "\n";
}

std::string help_of(const Subcommand& subcommand) {
  std::string text = fmt::format("Usage: ddprun {} [options] {}\n\n  {}\n\n", subcommand.name,
                                 subcommand.operand, subcommand.summary);
  if (subcommand.starts_job()) return text + "ddprun --help lists its options.\n";
  for (const Flag& flag : subcommand.flags) text += describe(flag);
  return text;
}

std::string full_help() {
  std::string text(introduction);
  std::string_view group;
  for (const Flag& flag : all_flags()) {
    if (std::exchange(group, flag.group) != flag.group) text += fmt::format("\n{}:\n", group);
    text += describe(flag);
  }
  text += "\nCommands, each with its own --help:\n";
  for (const Subcommand& subcommand : all_subcommands())
    text += fmt::format("  {:12}{}\n", subcommand.name, subcommand.summary);
  return text +
         "\nOptions take underscores, '=' and unique abbreviations. torchrun's options also\n"
         "take their defaults from PET_* variables, such as PET_NNODES.\n";
}

}  // namespace ddprun
