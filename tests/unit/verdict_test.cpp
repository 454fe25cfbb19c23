#include <csignal>

#include "catch.hpp"
#include "launcher/render/verdict_text.hpp"
#include "rendezvous/analysis/failures/judge.hpp"
#include "rendezvous/analysis/known_errors.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::test {
namespace {

using enum Finding;

const TimePoint judged_at(1h);

WorkerReport seen(Finding finding, Duration age = 0s, std::string summary = "an error") {
  const bool has_failed = finding >= not_started && finding != unwinding && finding != handling;
  return {.finding = finding,
          .alive = !has_failed && finding != finished,
          .age = age,
          .exit_code = has_failed ? 1 : 0,
          .predicate = "raised an exception",
          .summary = std::move(summary)};
}

// One node for each report.
JobEvidence file_of(std::vector<WorkerReport> reports) {
  JobEvidence file;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    reports[rank].rank = rank;
    file.nodes.push_back({.node_rank = rank,
                          .host = "gpu0" + std::to_string(rank + 1),
                          .first_rank = rank,
                          .worker_count = 1,
                          .status = NodeEvidence::Status::answered,
                          .as_of = judged_at,
                          .workers = {reports[rank]}});
  }
  return file;
}

Cause cause_of(const JobEvidence& file) { return judge(file).verdict.causes.at(0); }

}  // namespace

TEST_CASE("stronger evidence wins, even when the weaker came first") {
  const std::vector strongest_first{crashed,  exited,    unwinding, finished,
                                    handling, ambiguous, lost_peer};
  for (auto strong = strongest_first.begin(); strong != strongest_first.end(); ++strong) {
    for (auto weak = strong + 1; weak != strongest_first.end(); ++weak) {
      CAPTURE(static_cast<int>(*strong), static_cast<int>(*weak));
      const Duration weak_age = *strong == ambiguous ? 0s : 1s;
      const JobEvidence file =
          file_of({seen(*weak, weak_age, "weak"), seen(*strong, 1ms), seen(lost_peer)});
      CHECK(cause_of(file).rank == 1);
    }
  }
}

TEST_CASE("among equals the oldest comes first, by age and not by arrival") {
  JobEvidence file = file_of({seen(raised, 10ms, "A"), seen(raised, 500ms, "B")});
  file.nodes[1].as_of += 100ms;
  const Verdict verdict = judge(file).verdict;
  REQUIRE(verdict.causes.size() == 2);
  CHECK(verdict.causes[0].summary == "B");
  CHECK(verdict.causes[1].summary == "A");
}

TEST_CASE("an MPI abort explains a peer's exit with its code, unless that came well before") {
  WorkerReport caller = seen(exited, 0s, "called MPI_Abort");
  caller.mpi_peers_exit_code = 1;
  const Verdict verdict = judge(file_of({seen(exited, 50ms), caller})).verdict;
  REQUIRE(verdict.causes.size() == 1);
  CHECK(verdict.causes[0].rank == 1);
  CHECK(cause_of(file_of({seen(exited, 300ms), caller})).rank == 0);
  caller.mpi_peers_exit_code = 2;
  CHECK(cause_of(file_of({seen(exited, 50ms), caller})).rank == 0);
}

TEST_CASE("errors that differ only in their own rank are one error") {
  const auto causes = [](const std::string& first, const std::string& second) {
    return judge(file_of({seen(raised, 0s, first), seen(raised, 0s, second)})).verdict.causes;
  };
  CHECK(causes("no shard 0", "no shard 1").at(0).ranks == "0-1");
  CHECK(causes("no shard 0", "no shard 7").size() == 2);
}

TEST_CASE("lost peers alone blame nobody, and wait for better evidence") {
  const Judgement judgement = judge(file_of({seen(lost_peer), seen(running)}));
  CHECK(judgement.verdict.causes.at(0).kind == CauseKind::undetermined);
  CHECK(!judgement.verdict.causes.at(0).rank);
  CHECK(judgement.certainty == Certainty::open);
}

TEST_CASE("an exit that is under way is waited for, unless the cause is certain") {
  CHECK(judge(file_of({seen(exited), seen(dying)})).certainty == Certainty::open);
  CHECK(judge(file_of({seen(crashed), seen(dying)})).certainty == Certainty::certain);
}

TEST_CASE("a timeout blames who was absent, and a paused rank above all") {
  CHECK(cause_of(file_of({seen(timed_out), seen(running), seen(running)})).ranks == "1-2");
  const Cause cause = cause_of(file_of({seen(timed_out), seen(running), seen(paused)}));
  CHECK(cause.ranks == "2");
  CHECK(cause.exit_code == 124);
}

TEST_CASE("a silent node is the cause only when no worker has a fault of its own") {
  for (const Finding finding : {raised, lost_peer}) {
    JobEvidence file = file_of({seen(finding), seen(running)});
    file.nodes[1].status = NodeEvidence::Status::silent;
    file.nodes[1].workers.clear();
    CHECK(cause_of(file).kind == (finding == raised ? CauseKind::exception : CauseKind::node_lost));
  }
}

TEST_CASE("a stop does not hide a failure that came before it") {
  JobEvidence file = file_of({seen(raised, 3s), seen(running)});
  file.stop = {.signal = SIGTERM, .node_rank = 1, .host = "gpu02", .at = judged_at};
  CHECK(cause_of(file).kind == CauseKind::exception);
  file.nodes[0].workers[0].age = 10ms;
  CHECK(cause_of(file).kind == CauseKind::stopped);
}

TEST_CASE("the block that every node prints") {
  WorkerReport culprit = seen(raised, 1s, "ValueError: bad batch 17");
  culprit.pid = 4121;
  culprit.gpu = "1";
  culprit.evidence = {"  File \"train.py\", line 88, in step", "ValueError: bad batch 17"};
  Verdict verdict =
      judge(file_of({seen(lost_peer), culprit, seen(lost_peer), seen(running)})).verdict;
  verdict.elapsed = 252s;
  verdict.nodes = verdict.ranks = 4;
  CHECK(verdict_text(verdict) ==
        "ddprun: job failed after 4m 12s (4 nodes, 4 ranks)\n"
        "ddprun: root cause: rank 1 on gpu02 (local rank 0, GPU 1, pid 4121) raised an exception\n"
        "      File \"train.py\", line 88, in step\n"
        "    ValueError: bad batch 17\n"
        "ddprun: as a result: ranks 0,2 lost a peer; rank 3 was stopped by ddprun\n");
}

TEST_CASE("every error text has advice, and no row hides a later one") {
  for (const ErrorText& row : error_texts()) {
    CAPTURE(row.pattern);
    CHECK(!row.advice.empty());
    CHECK(classify_error_text(row.pattern) == &row);
  }
}

TEST_CASE("a specific error text beats the general one around it") {
  const auto meaning = [](std::string_view text) { return classify_error_text(text)->meaning; };
  CHECK(meaning("NCCL error: unhandled system error") == TextClass::ambiguous);
  CHECK(meaning("unhandled system error. Connection closed by remote peer gpu02") ==
        TextClass::lost_peer);
  CHECK(meaning("unhandled cuda error: uncorrectable ECC error encountered") == TextClass::cause);
  CHECK(classify_error_text("loss 0.25") == nullptr);
}

TEST_CASE("CUDA's errors have advice of their own") {
  for (const auto& [text, advice] : std::vector<std::pair<std::string, std::string>>{
           {"CUDA driver version is insufficient for CUDA runtime version", "driver is older"},
           {"no kernel image is available for execution on the device", "no code for this GPU"},
           {"uncorrectable NVLink error detected during the execution", "every GPU on that link"},
           {"the provided PTX was compiled with an unsupported toolchain.", "driver is older"},
           {"system has unsupported display driver / cuda driver combination", "libcuda"},
           {"unknown error", "nvidia-uvm"},
           {"unspecified launch failure", "Xid"},
           {"out of memory", "less GPU memory"}}) {
    CAPTURE(text);
    const ErrorText* const row = classify_error_text("RuntimeError: CUDA error: " + text);
    REQUIRE(row != nullptr);
    CHECK(contains(row->advice, advice));
    CHECK(row->meaning == (contains(text, "NVLink") ? TextClass::ambiguous : TextClass::cause));
  }
}

TEST_CASE("InfiniBand's timeout is known by its exact status, inside NCCL's remote error") {
  const auto is_infiniband = [](const std::string& details) {
    const std::string text = "ncclRemoteError: ...\nNET/IB: Got completion from peer a with ";
    return contains(classify_error_text(text + details)->advice, "InfiniBand");
  };
  CHECK(is_infiniband("error 12, opcode 0, len 0"));
  CHECK(is_infiniband("status=12 opcode=0 len=0"));
  CHECK(is_infiniband("status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0)"));
  CHECK_FALSE(is_infiniband("status=5 opcode=0 len=512 vendor err 249"));
  CHECK_FALSE(is_infiniband("error 5, opcode 12, len 12,"));
}

TEST_CASE("numbers, times and names in words") {
  CHECK(number_ranges({6, 0, 2, 1, 3, 4}) == "0-4,6");
  CHECK(rank_list({5}) == "rank 5");
  std::vector<int> odd;
  for (int rank = 1; rank < 2000; rank += 2) odd.push_back(rank);
  CHECK(number_ranges(odd).ends_with(",23 and 988 more"));
  CHECK(duration_text(300ms) == "0.3s");
  CHECK(duration_text(59'600ms) == "1m 00s");
  CHECK(duration_text(187min) == "3h 07m");
  CHECK(natural_less("node7", "node66"));
  CHECK(!natural_less("node070", "node8"));
  CHECK(signal_number("USR1") == SIGUSR1);
}

}  // namespace ddprun::test
