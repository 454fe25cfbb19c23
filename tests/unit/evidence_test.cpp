#include <csignal>

#include "agent/observe/diagnosis.hpp"
#include "agent/observe/error_sources.hpp"
#include "agent/observe/memory_watch.hpp"
#include "agent/process/proc_fs.hpp"
#include "catch.hpp"
#include "dice.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "scratch_tree.hpp"

namespace ddprun::test {
namespace {

using Lines = std::vector<std::string>;

const TimePoint now(1h);

const Lines traceback{"[rank3]: Traceback (most recent call last):",
                      "[rank3]:   File \"train.py\", line 1, in <module>",
                      "[rank3]: ValueError: bad batch"};

WorkerFacts ended_with(int code, int signal, Lines stderr_lines, Duration silence = 0s) {
  return {.pid = 42,
          .exit = ExitStatus{code, signal, now},
          .err = {std::move(stderr_lines), now - silence}};
}

WorkerReport report_of(const WorkerFacts& facts, const NodeFacts& node = {}) {
  return diagnose(facts, node, now);
}

// A job's cgroup with a limit, and a task's cgroup below it, as Slurm lays them out.
class Machine {
 public:
  explicit Machine(bool is_v1) : is_v1_(is_v1) {
    tree_.write("meminfo", "MemTotal: 16777216 kB");
    tree_.write(is_v1 ? "job/memory.limit_in_bytes" : "job/memory.max", "1073741824");
    tree_.write(is_v1 ? "job/task/memory.limit_in_bytes" : "job/task/memory.max",
                is_v1 ? "9223372036854771712" : "max");
  }

  MemoryCounters after(int kills, int limit_hits) const {
    const std::string killed = "oom_kill " + std::to_string(kills);
    const std::string hits = std::to_string(limit_hits);
    tree_.write("vmstat", "oom_kill 1000");
    if (is_v1_) {
      tree_.write("job/task/memory.oom_control", "oom_kill_disable 0\n" + killed);
      tree_.write("job/memory.failcnt", hits);
    } else {
      tree_.write("job/task/memory.events", "oom 0\n" + killed);
      tree_.write("job/memory.events", "max 7\noom " + hits + "\n" + killed);
    }
    OwnCgroups cgroups;
    CgroupPath& own = is_v1_ ? cgroups.memory_v1 : cgroups.unified;
    own = {tree_.root(), tree_.root() + "/job/task"};
    return read_memory_counters(cgroups, tree_.root());
  }

 private:
  bool is_v1_;
  ScratchTree tree_;
};

}  // namespace

TEST_CASE("a watchdog's abort, and a communicator that it has aborted, mark a victim") {
  const Lines backtrace(20, "frame #1: c10::Error::Error() + 0x96");
  for (Lines lines : std::vector<Lines>{
           {"[rank1]:[E1230 WorkNCCL.cpp:171] [TC] Operation timed out after 8011 ms"},
           {"Aborting process on rank 1 due to timeout - collective operation timed out"},
           {"[E ProcessGroupNCCL.cpp:629] [Rank 1] Watchdog caught collective operation "
            "timeout"}}) {
    lines.insert(lines.end(), backtrace.begin(), backtrace.end());
    for (const int signal : {SIGABRT, SIGSEGV})
      CHECK(report_of(ended_with(0, signal, lines, 1min)).finding == Finding::timed_out);
  }
  Lines aborted = traceback;
  aborted.back() = "[rank3]: DistBackendError: NCCL communicator was aborted on rank 3. ";
  CHECK(report_of(ended_with(1, 0, aborted)).finding == Finding::timed_out);
}

TEST_CASE("an error that the watchdog only prints is judged by its text") {
  WorkerFacts facts{.pid = 42, .trainer = TrainerFacts{.pid = 42}};
  facts.trainer->error = {.blame = protocol::Blame::lost_peer, .is_on_stderr = true};
  CHECK(report_of(facts).finding == Finding::lost_peer);
  facts.err = {{"[E ProcessGroupNCCL.cpp:5] Collective raised the following async exception: NCCL",
                "Last error:", "Error while creating shared memory segment"},
               now};
  CHECK(report_of(facts).finding == Finding::raised);
  CHECK(contains(report_of(facts).advice, "/dev/shm"));
}

TEST_CASE("SIGKILL is explained by the memory counters of either cgroup version") {
  for (const bool is_v1 : {true, false}) {
    CAPTURE(is_v1);
    const Machine machine(is_v1);
    const MemoryCounters before = machine.after(2, 5);
    const auto explained = [&](int kills, int limit_hits) {
      return report_of(ended_with(0, SIGKILL, {}),
                       {oom_kill_between(before, machine.after(kills, limit_hits))});
    };
    CHECK(explained(2, 9).finding == Finding::crashed);
    CHECK(explained(3, 5).predicate == "was killed: the host ran out of memory");
    CHECK(explained(3, 5).evidence.back().ends_with("the host has 16.0 GiB"));
    CHECK(explained(3, 6).predicate == "was killed: its cgroup ran out of memory");
    CHECK(explained(3, 6).evidence.back().ends_with("the cgroup's limit is 1.0 GiB"));
  }
}

TEST_CASE("without a cgroup, the host's count of kills is used") {
  const ScratchTree tree;
  tree.write("vmstat", "pgfault 9\noom_kill 4");
  CHECK(read_memory_counters({}, tree.root()).kills == 4);
}

TEST_CASE("cgroups are found on a host and inside a container") {
  const OwnCgroups hybrid =
      locate_cgroups("4:memory:/slurm/job_7\n0::/\n",
                     "30 25 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
                     "31 25 0:27 /slurm /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n");
  CHECK(hybrid.unified.directory == "/sys/fs/cgroup/unified");
  CHECK(hybrid.memory_v1.directory == "/sys/fs/cgroup/memory/job_7");
}

TEST_CASE("a process's name cannot confuse its state") {
  std::string text = "7 (a) Z 1 (b) S 3";
  for (int field = 0; field < 48; ++field) text += " 0";
  const proc::Stat stat = proc::parse_stat(text).value_or(proc::Stat{});
  CHECK(std::tuple(stat.name, stat.state, stat.parent) == std::tuple("a) Z 1 (b", 'S', 3));
}

TEST_CASE("a traceback on stderr explains an exit only if it fits") {
  CHECK(report_of(ended_with(1, 0, traceback)).summary == "ValueError: bad batch");
  CHECK(report_of(ended_with(1, 0, traceback)).finding == Finding::raised);
  CHECK(report_of(ended_with(1, 0, traceback, 5min)).finding == Finding::exited);
  CHECK(report_of(ended_with(3, 0, traceback)).finding == Finding::exited);
  CHECK(report_of(ended_with(0, 0, traceback)).finding == Finding::finished);
  CHECK(!final_traceback(
      {"Exception in thread Thread-1:", traceback[0], traceback[1], traceback[2]}));
}

TEST_CASE("an error raised while handling a lost peer is still a lost peer") {
  WorkerFacts facts = ended_with(1, 0, {});
  facts.trainer = {.pid = 42,
                   .error = {{.summary = "OSError: cannot save",
                              .earlier = {"RuntimeError: Connection closed by peer"}}}};
  CHECK(report_of(facts).finding == Finding::lost_peer);
}

TEST_CASE("an abort is judged by the C++ exception behind it") {
  const auto aborted = [](const std::string& what) {
    return report_of(
        ended_with(0, SIGABRT,
                   {"terminate called after throwing an instance of 'c10::DistBackendError'",
                    "  what():  " + what}));
  };
  CHECK(aborted("Watchdog caught collective operation timeout").finding == Finding::timed_out);
  CHECK(aborted("NCCL error: remote process exited or there was a network error").finding ==
        Finding::lost_peer);
  const WorkerReport ecc = aborted("CUDA error: uncorrectable ECC error encountered");
  CHECK(ecc.finding == Finding::raised);
  CHECK(ecc.exit_code == 134);
  CHECK(contains(ecc.advice, "out of service"));
}

TEST_CASE("an abort as Python shuts down hides no error, and makes no victim a culprit") {
  const auto aborted_after = [](Lines lines) {
    lines.emplace_back("terminate called without an active exception");
    return report_of(ended_with(0, SIGABRT, lines));
  };
  CHECK(aborted_after(traceback).summary == "ValueError: bad batch");
  CHECK(aborted_after({traceback[0], traceback[1], "RuntimeError: Connection closed by peer"})
            .finding == Finding::lost_peer);
  CHECK(aborted_after({}).finding == Finding::crashed);
  CHECK(contains(aborted_after({}).advice, "destroy_process_group"));
  CHECK(report_of(ended_with(0, SIGABRT, traceback)).finding == Finding::crashed);
}

TEST_CASE("a worker that is dumping core has already crashed") {
  const WorkerReport report = report_of({.state = ProcessState::dying, .dying_signal = SIGSEGV});
  CHECK(report.predicate == "was killed by SIGSEGV and is dumping core");
  CHECK(report.exit_code == 139);
}

TEST_CASE("an error file is read in both its forms, and a broken one is ignored") {
  const auto summary = [](const char* json) {
    return parse_error_file(json).value_or(protocol::WorkerError{}).summary;
  };
  CHECK(summary(R"({"message": {"message": "E: new"}})") == "E: new");
  CHECK(summary(R"({"message": "E: old", "timestamp": "1"})") == "E: old");
  for (const char* json : {R"({"message": {"mess)", "[1]", R"({"message": 5})"})
    CHECK(!parse_error_file(json));
}

TEST_CASE("a printed MPI abort counts only if the worker can have ended of it") {
  const auto is_abort = [](WorkerFacts facts) {
    facts.mpi.stage = MpiFacts::Stage::joined;
    return report_of(facts).mpi_peers_exit_code == 7;
  };
  const Lines on_copy{"Abort(7) on node 0 (rank 0 in comm 496): application called MPI_Abort"};
  CHECK(is_abort(ended_with(7, 0, on_copy)));
  CHECK(is_abort(ended_with(0, 0, on_copy)));  // behind a pipe
  CHECK(is_abort({.err = {on_copy, now}}));
  CHECK(!is_abort(ended_with(0, SIGKILL, on_copy)));
  CHECK(!is_abort(ended_with(7, 0, on_copy, 1min)));

  const Lines on_world{"Abort(7) on node 0 (rank 0 in comm 0): application called MPI_Abort"};
  CHECK(is_abort(ended_with(7, 0, on_world)));
  CHECK(!is_abort(ended_with(0, 0, on_world)));
  CHECK(!is_abort({.err = {on_world, now}}));
}

TEST_CASE("the noisiest node's evidence fits one frame") {
  Dice dice(8);
  for (const int workers : {256, protocol::max_workers_per_node}) {
    const WorkerReport noisy = report_of(ended_with(5, 0, Lines(40, std::string(2000, '"'))));
    protocol::Evidence evidence{std::vector(workers, noisy)};
    for (WorkerReport& report : evidence.workers)
      report.finding = static_cast<Finding>(dice.below(16));
    trim_for_sending(evidence.workers);
    CHECK(protocol::encode(protocol::Envelope{"job", 0, evidence}).size() <
          protocol::max_frame_bytes);
  }
}

}  // namespace ddprun::test
