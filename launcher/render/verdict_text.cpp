#include "launcher/render/verdict_text.hpp"

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

std::string first_line(const Verdict& verdict) {
  const std::string_view outcome = verdict.outcome();
  if (verdict.nodes == 0) return fmt::format("ddprun: job {} before it started\n", outcome);
  return fmt::format("ddprun: job {} after {} ({}, {}{})\n", outcome,
                     duration_text(verdict.elapsed), counted(verdict.nodes, "node"),
                     counted(verdict.ranks, "rank"),
                     verdict.attempts > 1 ? ", " + counted(verdict.attempts, "attempt") : "");
}

// The block has to fit a screen. The report has the rest.
std::string history_text(const std::vector<PastAttempt>& earlier) {
  constexpr std::size_t most = 10;
  if (earlier.empty()) return {};
  std::string text = "ddprun: earlier attempts:\n";
  for (std::size_t at = 0; at < earlier.size(); ++at) {
    if (at == 1 && earlier.size() > most) {
      at = earlier.size() - most + 2;
      text += fmt::format("    ... {} more, which --report lists\n", at - 1);
    }
    const PastAttempt& attempt = earlier[at];
    std::string ending = "it ended for a change of nodes";
    if (const std::optional<Cause>& cause = attempt.cause) {
      ending = cause->headline + (cause->kind == CauseKind::exception ? ": " + cause->summary : "");
    }
    text +=
        fmt::format("    {}, after {} on {}: {}\n", attempt.number, duration_text(attempt.elapsed),
                    counted(attempt.nodes, "node"), printable(ending));
  }
  return text;
}

}  // namespace

std::string missing_output_text(const std::vector<MissingOutput>& places) {
  std::string text;
  for (const MissingOutput& missing : places) {
    text += fmt::format("ddprun: output is missing from {} on {}: {}\n", printable(missing.place),
                        printable(missing.host), printable(missing.why));
  }
  return text;
}

std::string verdict_text(const Verdict& verdict) {
  std::string text = first_line(verdict);
  std::string_view title = "root cause";
  for (Cause cause : verdict.causes) {
    make_printable(cause);
    text += fmt::format("ddprun: {}: {}\n", title, cause.headline);
    for (const std::string& line : cause.evidence) text += fmt::format("    {}\n", line);
    if (!cause.advice.empty()) text += fmt::format("ddprun: advice: {}\n", cause.advice);
    title = "also";
  }
  if (!verdict.consequences.empty()) {
    text += fmt::format("ddprun: as a result: {}\n",
                        printable(verdict.consequences, 2 * max_line_bytes));
  }
  if (!verdict.why_final.empty())
    text += fmt::format("ddprun: not restarted: {}\n", printable(verdict.why_final));
  for (const std::string& warning : verdict.warnings)
    text += fmt::format("ddprun: warning: {}\n", printable(warning, 2 * max_line_bytes));
  return text + missing_output_text(verdict.missing) + history_text(verdict.earlier);
}

}  // namespace ddprun
