#include "rendezvous/analysis/failures/judge.hpp"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <set>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/analysis/failures/suspects.hpp"
#include "rendezvous/analysis/hangs/stacks.hpp"
#include "rendezvous/analysis/hangs/stall.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

using enum Finding;
using Status = NodeEvidence::Status;

// The verdict has to fit on a screen, however many ranks failed.
constexpr std::size_t most_causes = 3;
// A rank that exited with 0 this shortly before peers missed it needs no second opinion.
constexpr Duration promptly = 2s;

std::vector<FailedRank> among(std::vector<FailedRank> witnesses, const RankStates& ranks) {
  const std::vector<int> numbers = ranks_of(ranks);
  const std::set<int> wanted(numbers.begin(), numbers.end());
  std::erase_if(witnesses,
                [&](const FailedRank& each) { return !wanted.contains(each.report->rank); });
  return witnesses;
}

// Gloo's first timeout cuts the other ranks off, so what they show afterwards may yet change.
bool is_on_gpus(const JobSnapshot& job) {
  return std::ranges::any_of(
      job.groups(), [](const GroupMembers& members) { return members.front().progress->on_gpu; });
}

// Nothing but the code and the time of its exit show that a rank was ended by a peer's MPI abort.
std::set<int> ended_by_mpi_aborts(const FailedRanks& ranks) {
  constexpr Duration output_delay = 200ms;  // an abort is dated when its line is read
  std::map<int, TimePoint> first_aborts;
  for (const FailedRank& each : ranks) {
    if (const auto code = each.report->mpi_peers_exit_code)
      first_aborts.emplace(*code, each.when());
  }
  std::set<int> ended;
  for (const FailedRank& each : ranks) {
    const WorkerReport& report = *each.report;
    if (report.mpi_peers_exit_code || (report.finding != exited && report.finding != finished))
      continue;
    const auto abort = first_aborts.find(report.has_left_mpi ? 0 : report.exit_code);
    if (abort != first_aborts.end() && each.when() + output_delay >= abort->second)
      ended.insert(report.rank);
  }
  return ended;
}

class CauseFinder {
 public:
  explicit CauseFinder(const JobEvidence& file) : evidence_(file) {
    for (const NodeEvidence& node : file.nodes) {
      for (const WorkerReport& report : node.workers) ranks_.push_back({&node, &report});
    }
    std::ranges::stable_sort(ranks_, {}, &FailedRank::when);
    ended_by_mpi_ = ended_by_mpi_aborts(ranks_);
  }

  Judgement run() {
    const Certainty certainty = find_causes();
    const bool all_ended = std::ranges::none_of(
        ranks_, [](const FailedRank& failed_rank) { return failed_rank.report->alive; });
    Verdict verdict{.causes = causes_};
    if (!verdict.stopped() && !evidence_.fault) verdict.consequences = consequences();
    return {verdict, all_ended ? std::max(certainty, Certainty::likely) : certainty, awaits_answer_,
            may_change()};
  }

 private:
  bool may_change() const {
    const bool is_error = !causes_.empty() && with({not_started, crashed, out_of_memory}).empty() &&
                          !with({raised, exited, mismatched}).empty();
    return is_error &&
           std::ranges::any_of(ranks_, [](auto& each) { return each.report->may_yet_fail; });
  }

  Certainty find_causes() {
    if (evidence_.fault) {
      causes_.push_back(*evidence_.fault);
      return Certainty::certain;
    }
    const auto own_faults = with({not_started, raised, crashed, out_of_memory, mismatched});
    if (evidence_.stop && !failed_before(*evidence_.stop)) {
      causes_.push_back(stop_cause(*evidence_.stop));
      return Certainty::certain;
    }

    // Silence alone proves nothing while a worker's own fault explains the failure.
    const auto lost = lost_nodes(own_faults.empty() && !evidence_.stop);
    const bool node_went_first =
        !lost.empty() && (own_faults.empty() || lost.front()->as_of <= own_faults.front().when());
    if (node_went_first) accuse_nodes(lost);
    // MPI libraries can crash when a peer is gone, and no crash makes a rank exit with 0.
    FailedRanks deserters = with({exited});
    std::erase_if(deserters, [](const FailedRank& each) { return !each.report->has_left_mpi; });
    accuse(deserters);
    if (lost.empty() && with({not_started, crashed, out_of_memory}).empty()) accuse_the_odd_ones();
    accuse(own_faults, true);
    if (!lost.empty() && !node_went_first) accuse_nodes(lost);
    const bool has_strong_cause = !own_faults.empty() || !lost.empty();
    accuse(with({exited}), true);

    if (has_strong_cause) {
      const bool proven = !own_faults.empty() || lost.front()->status == Status::lost;
      return proven ? Certainty::certain : Certainty::likely;
    }
    const bool status_to_come = !with({dying}).empty();
    const Certainty certainty = causes_.empty() ? find_weak_cause() : Certainty::likely;
    return status_to_come ? Certainty::open : certainty;
  }

  // Blames the ranks whose error stands out. An error that many ranks share is often propagated
  // from another rank, and the rank that notices a mismatch need not be the wrong one.
  void accuse_the_odd_ones() {
    FailedRanks failed = with({raised, exited});
    if (failed.empty()) {
      explain_disagreement(with({mismatched}));
      return;
    }
    // An error raised after peers were lost may be a consequence whose text is not recognised.
    const FailedRanks victims = with({lost_peer});
    const FailedRank first = failed.front();
    for (const FailedRank& each : with({unwinding})) failed.push_back(each);
    std::erase_if(failed, [&](const FailedRank& each) {
      return each.report != first.report && !victims.empty() &&
             each.when() > victims.front().when() && !same_failure(*each.report, *first.report);
    });
    if (accuse(odd_ones_among(failed))) return;

    const bool is_rank_0_odd =
        compares_with_rank_0(*first.report) && 2 * failed.size() > ranks_.size();
    const std::optional<int> named = is_rank_0_odd ? 0 : rank_named_by(failed);
    const auto culprit = std::ranges::find(
        ranks_, named, [](auto& each) { return std::optional(each.report->rank); });
    if (culprit == ranks_.end() || (failed.size() == 1 && culprit->report == first.report)) return;
    accounted_for_.insert(culprit->report->rank);
    convict(failed, named_cause({*culprit}, failed));
  }

  void explain_disagreement(const std::vector<FailedRank>& noticed) {
    if (noticed.empty()) return;
    // An exception can lead a rank into another collective, as with `finally: barrier()`.
    if (accuse(with({unwinding}))) {
      for (const FailedRank& each : noticed) excused_.insert(each.report->rank);
      return;
    }
    const JobSnapshot job(evidence_.nodes);
    std::optional<Stall> mismatch = find_mismatch(job);
    if (!mismatch && noticed.size() == 1)
      mismatch = find_lone_dissenter(job, noticed.front().report->rank);
    FailedRanks odd = odd_claims_among(noticed);
    if (odd.empty() && mismatch) odd = among(ranks_, mismatch->culprits);
    Cause cause = odd.empty() ? worker_cause(noticed) : named_cause(odd, noticed);
    if (mismatch) cause.evidence.insert(cause.evidence.begin(), mismatch->headline);
    for (const FailedRank& each : odd) accounted_for_.insert(each.report->rank);
    convict(noticed, std::move(cause));
  }

  Certainty find_weak_cause() {
    if (accuse(with({gpu_fault})) || accuse(with({unwinding}))) return Certainty::likely;
    awaits_answer_ = std::ranges::any_of(
        ranks_, [](const FailedRank& failed_rank) { return failed_rank.report->is_yet_to_answer; });

    const auto victims = with({lost_peer, timed_out, ambiguous});
    const auto timeouts = with({timed_out});
    const std::vector<int> victim_ranks = ranks_of(victims);
    const JobSnapshot job(evidence_.nodes, {victim_ranks.begin(), victim_ranks.end()});
    const std::optional<Stall> holdup = find_holdup(job);
    std::vector<FailedRank> gone = gone_before(victims);
    // A pipeline's early stages finish before the others, and are missed by nobody.
    const std::vector<FailedRank> missed = holdup ? among(gone, holdup->culprits) : FailedRanks();
    if (!missed.empty() || (holdup && !timeouts.empty())) gone = missed;
    if (!gone.empty()) {
      if (went_on_alone(victims, gone, job)) {
        convict(victims, extra_call_cause(victims, gone));
        return Certainty::likely;
      }
      convict(gone, early_exit_cause(gone, victims));
      const bool prompt = victims.front().when() - gone.back().when() < promptly;
      const bool is_clear = gone.back().report->finding == finished && (prompt || !missed.empty());
      return is_clear ? Certainty::likely : Certainty::open;
    }
    if (accuse(with({handling}))) return Certainty::open;

    if (!timeouts.empty()) return explain_timeouts(timeouts, job, holdup);
    if (!victims.empty() && victims.front().report->finding == ambiguous) {
      std::vector<FailedRank> alike = with({ambiguous});
      std::erase_if(alike, [&](const FailedRank& each) {
        return !same_failure(*each.report, *victims.front().report);
      });
      accuse(alike);
      return Certainty::open;
    }
    causes_.push_back(undetermined_cause(victims, with({running, paused})));
    return Certainty::open;
  }

  // If most ranks have finished, the odd ones are those that made one more collective.
  bool went_on_alone(const FailedRanks& victims, const FailedRanks& gone,
                     const JobSnapshot& job) const {
    const auto was_in_collective = [&](const FailedRank& each) {
      const RankState* const seen = job.find(each.report->rank);
      return seen != nullptr && seen->has_groups() && !seen->snapshot.position.uses_transfers;
    };
    return victims.size() < gone.size() && victims.size() + gone.size() == ranks_.size() &&
           std::ranges::all_of(victims, was_in_collective);
  }

  Certainty explain_timeouts(const FailedRanks& timeouts, const JobSnapshot& job,
                             const std::optional<Stall>& holdup) {
    if (const std::optional<Stall> mistake = find_set_up_mistake(job)) {
      causes_.push_back(mistake->cause());
      return Certainty::likely;
    }
    if (const std::optional<Stall> mismatch = find_mismatch(job)) {
      causes_.push_back(mismatch->cause());
      return is_on_gpus(job) ? Certainty::likely : Certainty::open;
    }
    // A paused rank cannot have arrived; the running ones may only be waiting for it.
    const bool is_any_paused = !with({paused}).empty();
    if (holdup && is_on_gpus(job) && !is_any_paused) {
      const std::vector<FailedRank> culprits = among(ranks_, holdup->culprits);
      convict(culprits, holdup_cause(holdup->cause(), holdup->may_be_slow, timeouts));
      // A culprit that is exiting may still report why.
      return among(with({leaving}), holdup->culprits).empty() ? Certainty::likely : Certainty::open;
    }
    auto absent = is_any_paused ? with({paused}) : with({running, leaving, finished});
    const std::vector<int> ranks = narrow_absent(job, ranks_of(absent), ranks_of(timeouts));
    const std::set<int> kept(ranks.begin(), ranks.end());
    std::erase_if(absent,
                  [&](const FailedRank& each) { return !kept.contains(each.report->rank); });

    constexpr std::size_t most_stacks = 3;
    const RankStates seen = job.those(
        [&](const RankState& each) { return each.node->snapshots && kept.contains(each.rank()); });
    convict(absent, stall_cause(absent, timeouts, describe_stacks(seen, seen, most_stacks)));
    return Certainty::open;
  }

  // A scheduler signals workers along with ddprun, and their deaths may be seen first.
  bool failed_before(const StopRequest& stop) const {
    return std::ranges::any_of(
        with({not_started, raised, crashed, out_of_memory, mismatched, exited}),
        [&](const FailedRank& failed_rank) {
          const bool by_that_signal =
              failed_rank.report->exit_code == exit_code::signal_base + stop.signal;
          const bool may_be_reaction =
              failed_rank.report->signal == 0 && stop.at - failed_rank.when() < 1s;
          return failed_rank.when() < stop.at && !by_that_signal && !may_be_reaction;
        });
  }

  // Ranks that finished without an error. An exit can be seen long after the connections closed, so
  // exit time is used only to rule out a rank that was still running when a peer timed out.
  std::vector<FailedRank> gone_before(const std::vector<FailedRank>& victims) const {
    if (victims.empty()) return {};
    std::vector<FailedRank> gone = with({finished, leaving});
    if (victims.front().report->finding == timed_out) {
      std::erase_if(gone,
                    [&](const FailedRank& each) { return each.when() > victims.front().when(); });
    }
    return gone;
  }

  std::vector<FailedRank> with(std::initializer_list<Finding> findings) const {
    std::vector<FailedRank> found;
    for (const FailedRank& failed_rank : ranks_) {
      if (std::ranges::count(findings, failed_rank.report->finding) > 0 &&
          !ended_by_mpi_.contains(failed_rank.report->rank))
        found.push_back(failed_rank);
    }
    return found;
  }

  std::vector<const NodeEvidence*> lost_nodes(bool silent_too) const {
    std::vector<const NodeEvidence*> lost;
    for (const NodeEvidence& node : evidence_.nodes) {
      if (node.status == Status::lost || (silent_too && node.status == Status::silent)) {
        lost.push_back(&node);
      }
    }
    std::ranges::stable_sort(lost, {}, [](const NodeEvidence* node) {
      return std::pair(node->status != Status::lost, node->as_of);
    });
    return lost;
  }

  // Makes one cause for each distinct failure. Ranks that have not finished failing in the same
  // way are counted in, if asked.
  bool accuse(std::vector<FailedRank> suspects, bool with_followers = false) {
    std::erase_if(suspects, [&](const FailedRank& each) {
      return accounted_for_.contains(each.report->rank) || excused_.contains(each.report->rank);
    });
    const bool any = !suspects.empty();
    while (!suspects.empty() && causes_.size() < most_causes) {
      const WorkerReport& first = *suspects.front().report;
      const auto differs = [&](const FailedRank& each) {
        return !same_failure(first, *each.report);
      };
      const auto alike = std::ranges::stable_partition(suspects, differs);
      FailedRanks group(alike.begin(), alike.end());
      suspects.erase(alike.begin(), alike.end());
      for (const FailedRank& follower : with_followers ? with({unwinding}) : FailedRanks()) {
        if (!differs(follower) && !accounted_for_.contains(follower.report->rank))
          group.push_back(follower);
      }
      convict(group, worker_cause(group));
    }
    return any;
  }

  void convict(const std::vector<FailedRank>& group, Cause cause) {
    for (const FailedRank& failed_rank : group) accounted_for_.insert(failed_rank.report->rank);
    causes_.push_back(std::move(cause));
  }

  void accuse_nodes(const std::vector<const NodeEvidence*>& nodes) {
    for (const NodeEvidence* node : nodes) lost_.insert(node->node_rank);
    causes_.push_back(lost_nodes_cause(nodes));
  }

  enum class Fate {
    lost_with_node,
    failed_too,
    aborted,
    missed_peer,
    waited,
    had_finished,
    ended,
    unknown
  };

  static Fate fate_of(const WorkerReport& report) {
    switch (report.finding) {
      case lost_peer: return Fate::missed_peer;
      case timed_out: return Fate::waited;
      case finished: return Fate::had_finished;
      case running:
      case paused:
      case leaving:
      case unwinding:
      case handling: return report.alive ? Fate::ended : Fate::failed_too;
      default: return Fate::failed_too;
    }
  }

  static std::string describe(Fate fate, bool one) {
    const char* const was = one ? "was" : "were";
    switch (fate) {
      case Fate::lost_with_node: return fmt::format("{} lost", was);
      case Fate::failed_too: return "failed too";
      case Fate::aborted: return fmt::format("{} ended by MPI", was);
      case Fate::missed_peer: return "lost a peer";
      case Fate::waited: return "timed out";
      case Fate::had_finished: return "had finished";
      case Fate::ended: return fmt::format("{} stopped by ddprun", was);
      case Fate::unknown: return "could not be asked";
    }
    return {};
  }

  std::string consequences() const {
    std::map<Fate, std::vector<int>> fates;
    for (const NodeEvidence& node : evidence_.nodes) {
      if (node.status == Status::answered) continue;
      auto& ranks = fates[lost_.contains(node.node_rank) ? Fate::lost_with_node : Fate::unknown];
      for (int local = 0; local < node.worker_count; ++local) {
        ranks.push_back(node.first_rank + local);
      }
    }
    for (const FailedRank& failed_rank : ranks_) {
      const int rank = failed_rank.report->rank;
      if (accounted_for_.contains(rank)) continue;
      fates[ended_by_mpi_.contains(rank) ? Fate::aborted : fate_of(*failed_rank.report)].push_back(
          rank);
    }
    std::vector<std::string> clauses;
    for (const auto& [fate, ranks] : fates) {
      if (!ranks.empty())
        clauses.push_back(rank_list(ranks) + " " + describe(fate, ranks.size() == 1));
    }
    return join(clauses, "; ");
  }

  const JobEvidence& evidence_;
  std::vector<FailedRank> ranks_;  // oldest finding first
  std::vector<Cause> causes_;
  std::set<int> accounted_for_;
  std::set<int> excused_;
  std::set<int> ended_by_mpi_;
  std::set<int> lost_;
  bool awaits_answer_ = false;
};

}  // namespace

Judgement judge(const JobEvidence& file) { return CauseFinder(file).run(); }

}  // namespace ddprun
