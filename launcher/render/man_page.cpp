#include <utility>

#include <fmt/core.h>

#include "launcher/options/flags.hpp"
#include "launcher/options/subcommands.hpp"
#include "launcher/render/manual.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

constexpr std::string_view opening = R"(.SH NAME
ddprun \- launch distributed training, and name the cause when it fails
.SH SYNOPSIS
.B ddprun
.RI [ options ] " PROGRAM " [ ARGS ...]
.SH DESCRIPTION
Run ddprun once on each node, or once in all with \-\-hosts or in a Slurm job.
The nodes agree on ranks, and each starts one worker per GPU with torchrun's environment.
When anything fails, every node prints the same root cause, exits with the same code,
and leaves no process behind.
.PP
A
.I PROGRAM
that ends in .py, or is not executable, runs under Python.
Any other is looked for as a path, then on PATH, then among the bundled programs.
.SH OPTIONS
Options end at
.IR PROGRAM .
They take underscores, "=" and unique abbreviations.
Defaults are in parentheses.
)";

constexpr std::string_view closing = R"(.SH ENVIRONMENT
.TP
.B PET_*
Defaults for torchrun's options, such as PET_NNODES.
.TP
.B PYTHON_EXEC
The interpreter for Python programs.
Otherwise it is that of the environment that ddprun is installed in, or the first on PATH.
.TP
.B CUDA_VISIBLE_DEVICES
The GPUs that workers may be given, in order.
.TP
.BR ROCR_VISIBLE_DEVICES ", " HIP_VISIBLE_DEVICES
The same for AMD GPUs. The second counts within the first, and replaces CUDA_VISIBLE_DEVICES.
.TP
.BR GLOO_SOCKET_IFNAME ", " NCCL_SOCKET_IFNAME
Checked and kept if set; otherwise chosen where that is needed.
.SH SIGNALS
SIGINT, SIGTERM, SIGHUP and SIGQUIT stop the job on every node, and a second SIGINT kills it.
In a job with --nnodes MIN:MAX, SIGTERM to one node only takes that node out.
SIGUSR1 and SIGUSR2 go to every rank that has a handler for them, and the job goes on.
.SH EXIT STATUS
.TP
.B 0
Every worker on every node succeeded.
.TP
.B 2
Bad usage.
.TP
.B 124
The ranks timed out waiting for each other.
.TP
.B 125
The nodes could not meet, one was lost, or a check failed.
.TP
.BR 126 ", " 127
.I PROGRAM
cannot be run, or was not found.
.TP
.B other
The exit code of the worker at fault, or 128 plus the signal that killed it or stopped the job.
.SH EXAMPLES
.TP
.B ddprun train.py \-\-lr 0.1
Use every GPU of this node.
.TP
.B ddprun \-\-nnodes 2 \-\-rdzv\-endpoint gpu01 train.py
Use two nodes; run it on both.
.TP
.B ddprun \-\-nnodes 2 \-\-nproc\-per\-node 4 train
Train the bundled model; run it in two terminals.
.TP
.B ddprun\-srun \-N2 \-\-gpus\-per\-node=4 \-\- train.py
Get two nodes from Slurm, and use them.
.SH SEE ALSO
The manual in share/doc/ddprun, under the prefix that ddprun is installed in.
)";

std::string roff(std::string_view text) { return replaced(text, "-", "\\-"); }

std::string roff_entry(const Flag& flag) {
  std::string text =
      flag.letter == '\0' ? ".TP\n" : fmt::format(".TP\n\\fB\\-{}\\fR, ", flag.letter);
  text += fmt::format(R"(\fB\-\-{}\fR)", roff(flag.name));
  if (!flag.is_switch()) text += fmt::format(" \\fI{}\\fR", roff(flag.value));
  text += fmt::format("\n{}\n", roff(flag.help));
  return text;
}

}  // namespace

std::string man_page() {
  std::string text = fmt::format(".TH DDPRUN 1 \"\" \"ddprun {}\"\n{}", DDPRUN_VERSION, opening);
  std::string_view group;
  for (const Flag& flag : all_flags()) {
    if (std::exchange(group, flag.group) != flag.group) text += fmt::format(".SS {}\n", group);
    text += roff_entry(flag);
  }
  text += ".SH COMMANDS\n";
  for (const Subcommand& subcommand : all_subcommands()) {
    text += fmt::format(".SS ddprun {} {}\n{}\n", subcommand.name, subcommand.operand,
                        roff(subcommand.summary));
    for (const Flag& flag : subcommand.flags) text += flag.name == "help" ? "" : roff_entry(flag);
  }
  return text.append(closing);
}

}  // namespace ddprun
