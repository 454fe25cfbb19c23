#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdint>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "agent/observe/debuggers.hpp"
#include "agent/observe/native_stacks.hpp"
#include "agent/observe/progress_tracker.hpp"
#include "agent/observe/ras_reply.hpp"
#include "agent/observe/snapshot_taker.hpp"
#include "agent/process/proc_fs.hpp"
#include "catch.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace ddprun::test {

TEST_CASE("a rank stands still only while it may be waiting and its counters do not move") {
  ProgressTracker tracker(3, 10s);
  const auto standing_after = [&](int polls, std::int64_t moves) {
    std::vector<int> standing;
    for (int poll = 0; poll < polls; ++poll) {
      const TimePoint printed(poll * 1s);
      standing = tracker
                     .take({{.pulse = protocol::Pulse{moves, true}, .last_output = printed},
                            {.pulse = protocol::Pulse{moves, false}},
                            {.cpu_ticks = 100UL * poll}},
                           1s)
                     .standing;
    }
    return standing;
  };
  CHECK(standing_after(10, 1).empty());
  CHECK(standing_after(11, 2) == std::vector{0});
  CHECK(standing_after(1, 3).empty());
}

TEST_CASE("a rank that has moved since the last poll has not stood still") {
  ProgressTracker tracker(2, 10s);
  for (int poll = 0; poll <= 60; ++poll)
    tracker.take({{.pulse = protocol::Pulse{7, true}}, {}}, 1s);
  CHECK(tracker.still_for(0, protocol::Pulse{7, true}) == 60s);
  CHECK(tracker.still_for(0, std::nullopt) == 60s);
  CHECK(tracker.still_for(0, protocol::Pulse{8, true}) == 0s);
  CHECK(tracker.still_for(1, protocol::Pulse{}) == 61s);
  CHECK(tracker.still_for(1, protocol::Pulse{1, true}) == 0s);
}

TEST_CASE("a rank that tells nothing stands still when it neither computes nor prints") {
  ProgressTracker tracker(3, 10s);
  std::vector<int> standing;
  for (unsigned poll = 0; poll < 12; ++poll) {
    standing =
        tracker
            .take({{.cpu_ticks = poll}, {.last_output = TimePoint(poll * 1s)}, {.is_alive = false}},
                  1s)
            .standing;
  }
  CHECK(standing == std::vector{0});
}

TEST_CASE("the snapshots of the largest node fit one frame") {
  const std::string wide(2000, '\1');
  const GroupProgress group{.name = wide, .recent = std::vector<Collective>(2, {1, wide, wide})};
  protocol::NodeSnapshot snapshots;
  snapshots.ranks.assign(protocol::max_workers_per_node,
                         {.position = {wide, false, {group}, {wide}}});
  trim_for_sending(snapshots);
  CHECK(std::ssize(snapshots.ranks) == protocol::max_workers_per_node);
  CHECK_NOTHROW(protocol::encode(protocol::Envelope{.message = snapshots}));
}

TEST_CASE("debuggers' stacks are the main thread's, outermost first, without addresses") {
  CHECK(parse_py_spy(
            "Process 7: python x.py\n\nThread 9 (idle): \"loader\"\n    get (/q.py:1)\n"
            "Thread 7 (idle): \"MainThread\"\n    step (/a (b)/t.py:88)\n    <module> (t.py:3)\n"
            "Thread 8 (idle)\n    recv (/h.py:5)\n") ==
        std::vector<std::string>{"File \"t.py\", line 3, in <module>",
                                 "File \"/a (b)/t.py\", line 88, in step"});
  CHECK(native_frames({"_start", "main", "a::B<int>::c(int) const", "", "pause"}) ==
        std::vector<std::string>{"in main", "in a::B::c", "in pause"});
  CHECK(native_frames({"std::function<void ()>::call()", "void std::__invoke<F>(F&)", "step()",
                       "__sem_wait", "__futex_wait"}) ==
        std::vector<std::string>{"in step", "in __sem_wait"});
}

namespace {

// A child that runs `body`, and can say when it has got somewhere.
class Tracee {
 public:
  explicit Tracee(void (*body)(int)) {
    UniqueFd far;
    std::tie(near_, far) = open_socket_pair(SOCK_STREAM);
    pid_ = fork();
    REQUIRE(pid_ >= 0);
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    near_.reset();
    body(far.get());
    _exit(0);
  }
  ~Tracee() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  int pid() const { return pid_; }
  bool speaks() const {
    char byte = 0;
    return read(near_.get(), &byte, 1) == 1;
  }
  bool answers() const { return write(near_.get(), "?", 1) == 1 && speaks(); }

 private:
  UniqueFd near_;
  int pid_ = 0;
};

[[gnu::noinline]] void echo_for_ever(int socket) {
  for (char byte = 0; write(socket, &byte, 1) == 1 && read(socket, &byte, 1) == 1;) {
  }
}

// As in vfork, it cannot be interrupted until its child has exited.
[[gnu::noinline]] void wait_uninterruptibly(int socket) {
  alignas(16) static std::array<char, 65536> stack;
  const auto hold = [](void* fd) {
    char byte = 0;
    std::ignore = write(*static_cast<int*>(fd), &byte, 1);
    return static_cast<int>(read(*static_cast<int*>(fd), &byte, 1));
  };
  clone(hold, stack.data() + stack.size(), CLONE_VFORK | SIGCHLD, &socket);
  echo_for_ever(socket);
}

bool is_echoing(const std::vector<std::string>& names) {
  return std::ranges::count(native_frames(names), "in ddprun::test::echo_for_ever") == 1;
}

}  // namespace

TEST_CASE("a process is unwound again and again, and goes on") {
  const Tracee tracee(echo_for_ever);
  REQUIRE(tracee.speaks());
  NativeStacks stacks(tracee.pid());
  for (int look = 0; look < 20; ++look) {
    CHECK(is_echoing(stacks.of_main_thread()));
    CHECK(is_echoing(stacks.of_all_threads()[tracee.pid()]));
    REQUIRE(tracee.answers());
  }
}

TEST_CASE("a stopped process is unwound, and stays stopped") {
  const Tracee tracee(echo_for_ever);
  REQUIRE(tracee.speaks());
  kill(tracee.pid(), SIGSTOP);
  REQUIRE(waitpid(tracee.pid(), nullptr, WUNTRACED) == tracee.pid());
  CHECK(is_echoing(NativeStacks(tracee.pid()).of_main_thread()));
  while (proc::state_of(tracee.pid(), tracee.pid()) == 'R') std::this_thread::yield();
  CHECK(proc::state_of(tracee.pid(), tracee.pid()) == 'T');
  kill(tracee.pid(), SIGCONT);
  CHECK(tracee.answers());
}

TEST_CASE("a process in an uninterruptible wait neither holds up a look nor stops afterwards") {
  const Tracee tracee(wait_uninterruptibly);
  REQUIRE(tracee.speaks());
  NativeStacks stacks(tracee.pid());
  stacks.of_main_thread();
  REQUIRE(tracee.answers());
  CHECK(tracee.answers());
}

TEST_CASE("a process that has ended has no stack, and keeps its exit status") {
  const Tracee tracee([](int) {});
  siginfo_t end{};
  REQUIRE(waitid(P_PID, tracee.pid(), &end, WEXITED | WNOWAIT) == 0);
  CHECK(NativeStacks(tracee.pid()).of_all_threads().empty());
  CHECK(waitid(P_PID, tracee.pid(), &end, WEXITED | WNOWAIT) == 0);
  CHECK(NativeStacks(0).of_main_thread().empty());
}

TEST_CASE("only the process that is furthest behind in NCCL is odd") {
  const std::string reply = R"(OK
{"communicators": [{"hash": "0x1", "size": 3, "ranks": [
  {"host": "10.0.0.1", "pid": 5, "status": {}, "collective_counts": {"AllReduce": 9}},
  {"host": "10.0.0.2", "pid": 6, "status": {}, "collective_counts": {"AllReduce": 7}},
  {"host": "10.0.0.2", "pid": 7, "status": {}, "collective_counts": {"AllReduce": 8}}]}]})";
  const NcclLag lag = find_nccl_lags(reply).begin()->second;
  REQUIRE(lag.odd_ones.size() == 1);
  CHECK(lag.odd_ones.front().pid == 6);
  for (const char* impossible : {"1e30", "-6", "6.5"})
    CHECK(find_nccl_lags(replaced(reply, "6", impossible)).empty());
}

}  // namespace ddprun::test
