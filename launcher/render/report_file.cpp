#include "launcher/render/report_file.hpp"

#include <ctime>

#include <fmt/core.h>

#include "launcher/render/clock_text.hpp"
#include "launcher/render/document.hpp"
#include "launcher/render/status_file.hpp"
#include "launcher/render/verdict_text.hpp"
#include "launcher/system/atomic_file.hpp"
#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/codec.hpp"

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
  Document missing = Document::array();
  for (const MissingOutput& each : verdict.missing) {
    missing.push_back({{"host", printable(each.host)},
                       {"place", printable(each.place)},
                       {"reason", printable(each.why)}});
  }
  const auto time_at = [&](Duration since_start) {
    return verdict.started_at == 0
               ? Document()
               : Document(timestamp_text(verdict.started_at + since_start / 1ms));
  };
  return pretty({{"version", report_version},
                 {"job_id", job_id},
                 {"outcome", verdict.outcome()},
                 {"exit_code", verdict.exit_code()},
                 {"attempts", verdict.attempts},
                 {"nodes", verdict.nodes},
                 {"ranks", verdict.ranks},
                 {"seconds", seconds_of(verdict.elapsed)},
                 {"started_at", time_at(0s)},
                 {"ended_at", time_at(verdict.elapsed)},
                 {"seconds_lost", seconds_of(verdict.lost)},
                 {"cause", verdict.succeeded() ? Document() : cause_json(verdict.causes.front())},
                 {"other_causes", other_causes},
                 {"consequences", verdict.consequences},
                 {"earlier_attempts", earlier},
                 {"warnings", verdict.warnings},
                 {"missing_output", missing}});
}

std::vector<VerdictFile> report_files(const RunPlan& plan) {
  std::vector<VerdictFile> files;
  if (const std::string& path = plan.report_file; !path.empty()) {
    const auto write = [path, id = plan.agent.rendezvous.job_id](const Verdict& verdict,
                                                                 bool is_draft) {
      return is_draft && must_write_in_place(path)
                 ? ""
                 : write_atomically(path, report_json(verdict, id));
    };
    files.push_back({path, write, true});
  }
  if (const std::string& path = plan.torch_error_file; !path.empty()) {
    files.push_back({path, [path](const Verdict& verdict, bool is_draft) {
                       return is_draft || verdict.succeeded()
                                  ? ""
                                  : write_atomically(path,
                                                     torch_error_json(verdict.causes.front()));
                     }});
  }
  if (const std::optional<StatusFile>& file = plan.status_file) {
    files.push_back({file->path, [file = *file](const Verdict& verdict, bool) {
                       return write_status(file, verdict_text(verdict), verdict.exit_code() == 0);
                     }});
  }
  return files;
}

}  // namespace ddprun
