#include "launcher/report/report_file.hpp"

#include <ctime>

#include <fmt/core.h>

#include "launcher/report/document.hpp"
#include "launcher/site/atomic_file.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/verdict/causes.hpp"

namespace ddprun {
namespace {

constexpr int report_version = 1;

Document cause_json(Cause cause) {
  make_printable(cause);
  return {{"kind", protocol::name_of(cause.kind)},
          {"rank", or_null(cause.rank)},
          {"node_rank", or_null(cause.node_rank)},
          {"host", or_null(cause.host)},
          {"ranks", cause.ranks},
          {"headline", cause.headline},
          {"summary", cause.summary},
          {"evidence", cause.evidence},
          {"advice", cause.advice}};
}

double seconds_of(Duration duration) { return static_cast<double>(duration / 1ms) / 1000; }

// As torchrun leaves it in its own TORCHELASTIC_ERROR_FILE.
std::string torch_error_json(const Cause& cause) {
  const Document extra{{"py_callstack", join(cause.evidence, "\n")},
                       {"timestamp", std::to_string(std::time(nullptr))}};
  return pretty(
      {{"message",
        {{"message", cause.summary}, {"extraInfo", extra}, {"errorCode", cause.exit_code}}}});
}

}  // namespace

std::string report_json(const Verdict& verdict, const std::string& job_id) {
  Document other_causes = Document::array();
  for (std::size_t at = 1; at < verdict.causes.size(); ++at)
    other_causes.push_back(cause_json(verdict.causes[at]));
  Document earlier = Document::array();
  for (const PastAttempt& attempt : verdict.earlier) {
    earlier.push_back({{"attempt", attempt.number},
                       {"nodes", attempt.nodes},
                       {"ranks", attempt.ranks},
                       {"seconds", seconds_of(attempt.elapsed)},
                       {"cause", attempt.cause ? cause_json(*attempt.cause) : Document()}});
  }
  return pretty({{"version", report_version},
                 {"job_id", job_id},
                 {"outcome", verdict.outcome()},
                 {"exit_code", verdict.exit_code()},
                 {"attempts", verdict.attempts},
                 {"nodes", verdict.nodes},
                 {"ranks", verdict.ranks},
                 {"seconds", seconds_of(verdict.elapsed)},
                 {"cause", verdict.succeeded() ? Document() : cause_json(verdict.causes.front())},
                 {"other_causes", other_causes},
                 {"consequences", verdict.consequences},
                 {"earlier_attempts", earlier}});
}

std::string write_reports(const RunPlan& plan, const Verdict& verdict) {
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
  return text;
}

}  // namespace ddprun
