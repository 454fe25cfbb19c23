#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "agent/agent.hpp"
#include "launcher/cli/help.hpp"
#include "launcher/cli/usage_error.hpp"
#include "launcher/plan/run_plan.hpp"
#include "launcher/report/dry_run.hpp"
#include "launcher/report/report_file.hpp"
#include "launcher/report/verdict_text.hpp"
#include "rendezvous/protocol/text.hpp"

namespace ddprun {
namespace {

std::string record_verdict(const RunPlan& plan, const Verdict& verdict) {
  std::string text;
  const auto write = [&](const std::string& path, const std::string& contents) {
    if (const std::string problem = write_atomically(path, contents); !problem.empty()) {
      text += fmt::format("ddprun: cannot write {}: {}\n", printable(path), problem);
    }
  };
  if (!plan.report_file.empty())
    write(plan.report_file, report_json(verdict, plan.agent.meeting.job_id));
  if (!plan.torch_error_file.empty() && !verdict.succeeded()) {
    write(plan.torch_error_file, torch_error_json(verdict.causes.front()));
  }
  return text + verdict_text(verdict);
}

int print(const std::string& text) {
  return std::fputs(text.c_str(), stdout) < 0 ? exit_code::failure : 0;
}

int launch(std::vector<std::string> words) {
  const CommandLine line = parse_command_line(std::move(words), environment_variable);
  if (line.is_on("help-all")) return print(full_help());
  if (line.is_on("help")) return print(short_help());
  if (line.is_on("version")) return print("ddprun " DDPRUN_VERSION "\n");

  const RunPlan plan = plan_run(line, find_installation(), environment_variable);
  if (line.is_on("dry-run")) {
    const DryRun result = dry_run(line, plan);
    return std::max(print(result.text), result.exit_code);
  }
  return run_agent(plan.agent,
                   [plan](const Verdict& verdict) { return record_verdict(plan, verdict); })
      .exit_code();
}

int complain(const std::exception& error, int code) {
  std::fputs(("ddprun: " + printable(error.what()) + "\n").c_str(), stderr);
  return code;
}

}  // namespace
}  // namespace ddprun

int main(int argc, char** argv) {
  try {
    return ddprun::launch({argv + std::min(argc, 1), argv + argc});
  } catch (const ddprun::UsageError& error) {
    return ddprun::complain(error, ddprun::exit_code::usage);
  } catch (const std::exception& error) {
    return ddprun::complain(error, ddprun::exit_code::infrastructure);
  }
}
