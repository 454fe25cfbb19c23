#include "rendezvous/analysis/causes.hpp"

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

std::string worker_name(const FailedRank& failed_rank) {
  const WorkerReport& report = *failed_rank.report;
  std::string details = fmt::format("local rank {}", report.local_rank);
  if (!report.gpu.empty()) details += ", GPU " + report.gpu;
  if (report.pid != 0) details += fmt::format(", pid {}", report.pid);
  return fmt::format("rank {} on {} ({})", report.rank, failed_rank.node->host, details);
}

std::string group_name(const FailedRanks& group) {
  if (group.size() == 1) return worker_name(group.front());
  std::set<std::string_view> hosts;
  for (const FailedRank& failed_rank : group) hosts.insert(failed_rank.node->host);
  const std::string place =
      hosts.size() == 1 ? group.front().node->host : counted(std::ssize(hosts), "host");
  return fmt::format("{} on {}", rank_list(ranks_of(group)), place);
}

Cause blame(CauseKind kind, int code, const FailedRanks& group) {
  const FailedRank& first = group.front();
  return {.kind = kind,
          .exit_code = code,
          .rank = first.report->rank,
          .node_rank = first.node->node_rank,
          .host = first.node->host,
          .ranks = number_ranges(ranks_of(group)),
          .is_hardware = first.report->is_hardware,
          .is_on_one_node =
              std::ranges::count(group, first.node, &FailedRank::node) == std::ssize(group)};
}

CauseKind kind_of(const WorkerReport& report) {
  switch (report.finding) {
    case Finding::not_started: return CauseKind::spawn;
    case Finding::out_of_memory: return CauseKind::oom;
    case Finding::mismatched: return CauseKind::mismatch;
    case Finding::exited: return CauseKind::exit;
    case Finding::crashed: return CauseKind::signal;
    case Finding::gpu_fault:
      if (report.exit_code == exit_code::stall) return CauseKind::stall;
      [[fallthrough]];
    case Finding::ambiguous: return report.signal != 0 ? CauseKind::signal : CauseKind::exception;
    default: return CauseKind::exception;
  }
}

int failure_code(const WorkerReport& report) {
  return report.exit_code != 0 ? report.exit_code : exit_code::failure;
}

std::string quote(const FailedRank& failed_rank) {
  return fmt::format("rank {}: {}", failed_rank.report->rank, failed_rank.report->summary);
}

// Splits off the leading run of digits, or of anything else.
std::string_view take_token(std::string_view& text) {
  constexpr std::string_view digits = "0123456789";
  const bool is_number = contains(digits, text.substr(0, 1));
  const std::string_view token =
      text.substr(0, is_number ? text.find_first_not_of(digits) : text.find_first_of(digits));
  text.remove_prefix(token.size());
  return token;
}

}  // namespace

std::vector<int> ranks_of(const FailedRanks& witnesses) {
  std::vector<int> ranks;
  ranks.reserve(witnesses.size());
  for (const FailedRank& failed_rank : witnesses) ranks.push_back(failed_rank.report->rank);
  return ranks;
}

std::string node_name(int node_rank, const std::string& host) {
  return fmt::format("node {} ({})", node_rank, host);
}

bool same_failure(const WorkerReport& left, const WorkerReport& right) {
  if (kind_of(left) != kind_of(right) || left.exit_code != right.exit_code) return false;
  // An error that ddprun has advice for varies in its figures, such as how much memory was free.
  const bool known_error = !left.advice.empty() && !right.advice.empty();
  std::string_view first = left.summary;
  std::string_view second = right.summary;
  while (!first.empty() && !second.empty()) {
    const std::string_view one = take_token(first);
    const std::string_view other = take_token(second);
    if (one == other) continue;
    const std::pair numbers(parse_number<int>(one), parse_number<int>(other));
    const auto are = [&](int WorkerReport::* field) {
      return numbers.first == left.*field && numbers.second == right.*field;
    };
    if (known_error && numbers.first && numbers.second) continue;
    if (!are(&WorkerReport::rank) && !are(&WorkerReport::local_rank) && !are(&WorkerReport::pid)) {
      return false;
    }
  }
  return first.empty() && second.empty();
}

Cause worker_cause(const FailedRanks& culprits) {
  const WorkerReport& first = *culprits.front().report;
  Cause cause = blame(kind_of(first), failure_code(first), culprits);
  if (culprits.size() == 1) {
    cause.headline = fmt::format("{} {}", worker_name(culprits.front()), first.predicate);
  } else {
    cause.headline = fmt::format("each of {} {}; the first was {}", rank_list(ranks_of(culprits)),
                                 first.predicate, worker_name(culprits.front()));
  }
  if (cause.kind == CauseKind::mismatch) {
    // Whoever notices a disagreement need not be the one who is wrong.
    cause.rank = cause.node_rank = std::nullopt;
    cause.host = std::nullopt;
    cause.headline = fmt::format("the ranks disagree, as {} noticed", group_name(culprits));
  }
  cause.summary = first.summary;
  cause.evidence = first.evidence;
  cause.advice = first.advice;
  return cause;
}

Cause named_cause(const FailedRanks& culprits, const FailedRanks& told) {
  const auto own = std::ranges::find(told, culprits.front().report, &FailedRank::report);
  const WorkerReport& error = *(own == told.end() ? told.front() : *own).report;
  Cause cause = blame(kind_of(error), failure_code(error), culprits);
  cause.headline = fmt::format("{} {} at fault, by the error on {}", group_name(culprits),
                               culprits.size() == 1 ? "is" : "are", rank_list(ranks_of(told)));
  cause.summary = error.summary;
  cause.evidence = error.evidence.empty() ? told.front().report->evidence : error.evidence;
  cause.advice = error.advice;
  return cause;
}

Cause early_exit_cause(const FailedRanks& gone, const FailedRanks& waiting) {
  const WorkerReport& first = *gone.front().report;
  Cause cause = blame(CauseKind::early_exit, exit_code::failure, gone);
  const std::string deed =
      gone.size() == 1 ? first.summary : replaced(first.summary, " its ", " their ");
  cause.summary = fmt::format("{} while {} still needed {}",
                              first.finding == Finding::finished ? "exited with code 0" : deed,
                              rank_list(ranks_of(waiting)), gone.size() == 1 ? "it" : "them");
  cause.headline = fmt::format("{} {}", group_name(gone), cause.summary);
  cause.evidence = first.evidence;
  // Where the others were shows which call was missed.
  constexpr std::ptrdiff_t most_lines = 6;
  const WorkerReport& victim = *waiting.front().report;
  if (std::ssize(victim.evidence) > 1) {
    cause.evidence.push_back(fmt::format("rank {} was here:", victim.rank));
    cause.evidence.insert(
        cause.evidence.end(), victim.evidence.begin(),
        victim.evidence.begin() + std::min(most_lines, std::ssize(victim.evidence) - 1));
  }
  cause.advice =
      "every rank must take part in every collective: look for an early return, or for ranks "
      "with unequal numbers of batches";
  if (victim.misses_mpi_rank) {
    cause.advice = fmt::format(
        "rank {} has started MPI, which waits for every rank; if only some are meant to use it, "
        "give --no-mpi",
        victim.rank);
  }
  return cause;
}

Cause extra_call_cause(const FailedRanks& waiting, const FailedRanks& gone) {
  Cause cause = blame(CauseKind::mismatch, exit_code::failure, waiting);
  cause.summary = fmt::format("made a collective call that {}, which had finished, never made",
                              rank_list(ranks_of(gone)));
  cause.headline = fmt::format("{} {}", group_name(waiting), cause.summary);
  cause.evidence = waiting.front().report->evidence;
  cause.advice = extra_call_advice;
  return cause;
}

Cause stall_cause(const std::vector<FailedRank>& absent, const FailedRanks& timed_out,
                  std::vector<std::string> stacks) {
  Cause cause{.kind = CauseKind::stall, .exit_code = exit_code::stall};
  if (absent.empty()) {
    cause.summary = rank_list(ranks_of(timed_out)) + " timed out, and no rank is seen to be absent";
    cause.headline = cause.summary;
  } else {
    cause = blame(CauseKind::stall, exit_code::stall, absent);
    cause.summary =
        fmt::format("did not arrive where {} timed out", rank_list(ranks_of(timed_out)));
    cause.headline = fmt::format("{} {}", group_name(absent), cause.summary);
    cause.evidence = std::move(stacks);
  }
  if (!absent.empty() && cause.evidence.empty()) {
    cause.evidence.push_back(
        fmt::format("rank {} {}", absent.front().report->rank, absent.front().report->predicate));
  }
  cause.evidence.push_back(quote(timed_out.front()));
  cause.advice = absent.empty()
                     ? "the ranks' calls may differ; if not, run ddprun check with the same options"
                     : timed_out.front().report->advice;
  return cause;
}

Cause holdup_cause(Cause stall, bool may_be_slow, const FailedRanks& timed_out) {
  const auto victim = std::ranges::find_if(
      timed_out, [&](const FailedRank& each) { return each.report->rank != stall.rank; });
  stall.evidence.push_back(quote(victim == timed_out.end() ? timed_out.front() : *victim));
  if (may_be_slow)
    stall.advice = "if it is meant to take this long, raise the process group's timeout";
  return stall;
}

Cause undetermined_cause(const std::vector<FailedRank>& failed,
                         const std::vector<FailedRank>& unharmed) {
  Cause cause{.summary = "undetermined; no rank shows a fault of its own"};
  cause.headline = cause.summary;
  if (!failed.empty()) {
    cause.exit_code = failure_code(*failed.front().report);
    cause.evidence.push_back("first to fail: " + worker_name(failed.front()));
    cause.evidence.push_back(quote(failed.front()));
    const auto is_elsewhere = [&](const FailedRank& each) {
      return each.node->host != failed.front().node->host;
    };
    // Within one host there is no network to suspect.
    if (failed.front().report->finding != Finding::lost_peer ||
        std::ranges::any_of(failed, is_elsewhere) || std::ranges::any_of(unharmed, is_elsewhere)) {
      cause.advice = failed.front().report->advice;
    }
  }
  if (!unharmed.empty()) cause.evidence.push_back("still running: " + group_name(unharmed));
  return cause;
}

Cause lost_nodes_cause(const std::vector<const NodeEvidence*>& nodes) {
  const NodeEvidence& first = *nodes.front();
  Cause cause{.kind = CauseKind::node_lost,
              .exit_code = exit_code::infrastructure,
              .node_rank = first.node_rank,
              .host = first.host,
              .summary = node_name(first.node_rank, first.host) + " " + first.how_lost,
              .advice = fmt::format("check that {} is up and reachable, and whether something "
                                    "killed ddprun there (dmesg, the scheduler's log)",
                                    first.host)};
  cause.headline =
      fmt::format("{} was lost: it {}", node_name(first.node_rank, first.host), first.how_lost);
  if (nodes.size() > 1) {
    std::vector<int> others;
    for (const NodeEvidence* node : nodes) {
      if (node != &first) others.push_back(node->node_rank);
    }
    cause.evidence.push_back("also lost: " + rank_list(others, "node"));
  }
  return cause;
}

constexpr std::string_view launchers_link = "the connection between the launcher and";

Cause lost_launcher_cause(int node_rank, const std::string& host, const std::string& how) {
  const std::string problem =
      fmt::format("{} {} was lost: {}", launchers_link, node_name(node_rank, host), how);
  return {.kind = CauseKind::node_lost,
          .exit_code = exit_code::infrastructure,
          .node_rank = node_rank,
          .host = host,
          .headline = problem,
          .summary = problem,
          .advice = fmt::format("check that {} is up and reachable, and whether something killed "
                                "ddprun or ssh",
                                host)};
}

bool is_lost_launcher(const Cause& cause) { return cause.summary.starts_with(launchers_link); }

Cause suspended_launcher_cause(const std::string& host, Duration pause) {
  const std::string problem =
      fmt::format("the launcher on {} was suspended for {}, so the nodes gave it up", host,
                  duration_text(pause));
  return {.kind = CauseKind::node_lost,
          .exit_code = exit_code::infrastructure,
          .host = host,
          .headline = problem,
          .summary = problem,
          .advice =
              "they wait for --node-timeout; raise that if Ctrl-Z or a scheduler may suspend "
              "ddprun for longer"};
}

Cause stop_cause(const StopRequest& request) {
  Cause cause{.kind = CauseKind::stopped,
              .exit_code = exit_code::signal_base + request.signal,
              .node_rank = request.node_rank,
              .host = request.host};
  cause.summary =
      fmt::format("ddprun on {} received {}",
                  request.node_rank ? node_name(*request.node_rank, request.host) : request.host,
                  signal_name(request.signal));
  cause.headline = cause.summary;
  return cause;
}

Cause rendezvous_cause(std::string problem, std::string advice) {
  return {.kind = CauseKind::rendezvous,
          .exit_code = exit_code::infrastructure,
          .headline = problem,
          .summary = std::move(problem),
          .advice = std::move(advice)};
}

Cause spawn_cause(int code, std::optional<std::string> host, std::string problem,
                  std::string advice) {
  return {.kind = CauseKind::spawn,
          .exit_code = code,
          .host = std::move(host),
          .headline = problem,
          .summary = std::move(problem),
          .advice = std::move(advice)};
}

std::optional<job_event::ErrorSwallowed> swallowed_errors(const std::vector<WorkerReport>& logged,
                                                          int world_size) {
  const auto own = std::ranges::find(logged, Finding::raised, &WorkerReport::finding);
  const auto own_errors = std::ranges::count(logged, Finding::raised, &WorkerReport::finding);
  if (own == logged.end() || (own_errors == std::ssize(logged) && own_errors < world_size))
    return std::nullopt;
  std::vector<int> others;
  for (const WorkerReport& each : logged) {
    if (each.rank != own->rank) others.push_back(each.rank);
  }
  return job_event::ErrorSwallowed{own->rank, printable(own->summary), RankSet::of(others)};
}

void make_printable(Cause& cause) {
  constexpr std::size_t most_lines = 40;
  constexpr std::size_t longest_line = 2 * max_line_bytes;
  if (cause.evidence.size() > most_lines) cause.evidence.resize(most_lines);
  for (std::string& line : cause.evidence) line = printable(line, longest_line);
  for (std::string* text : {&cause.ranks, &cause.headline, &cause.summary, &cause.advice}) {
    *text = printable(*text, longest_line);
  }
  if (cause.host) cause.host = printable(*cause.host);
}

}  // namespace ddprun
