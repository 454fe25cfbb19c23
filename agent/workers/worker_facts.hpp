#pragma once

// What the agent knows about a worker and its node, before any of it is interpreted.

#include <optional>
#include <string>
#include <vector>

#include "agent/accelerators/gpu_health.hpp"
#include "agent/process/resources.hpp"
#include "rendezvous/protocol/worker_messages.hpp"

namespace ddprun {

struct ExitStatus {
  int code = 0;
  int signal = 0;
  TimePoint at;

  bool is_success() const { return code == 0 && signal == 0; }
};

struct StreamTail {
  std::vector<std::string> lines;
  TimePoint last_written;
};

// A process that registered on the agent's socket.
struct TrainerFacts {
  int pid = 0;
  bool in_background = false;
  bool answers_questions = false;
  std::optional<protocol::WorkerError> error;
  TimePoint error_at;
  protocol::Answer answer;
  TimePoint answer_at;
  std::optional<TimePoint> left_at;   // when its program finished
  std::optional<TimePoint> ended_at;  // when its process exited
  StreamTail err_when_left;
};

// Why a rank cannot go on in its MPI world.
struct MpiFailure {
  enum class Kind { aborted, never_finalized, misses_rank, unserved, foreign_pmi };

  Kind kind = Kind::aborted;
  int number = 0;    // an abort's code, or the rank that is missed
  std::string text;  // an abort's message, or what ddprun does not serve
  TimePoint at;
};

struct MpiFacts {
  enum class Stage { unused, joined, finalized };

  Stage stage = Stage::unused;
  bool tells_finalize_late = false;  // MPICH does so in an exit handler, which _exit skips
  std::optional<MpiFailure> failure;
  std::string complaint;  // the latest that Open MPI has had ddprun print
};

enum class ProcessState { running, paused, dying };

struct WorkerFacts {
  int rank = 0;
  int local_rank = 0;
  int pid = 0;
  std::string gpu;
  std::string program;
  int spawn_error = 0;
  std::optional<ExitStatus> exit;
  ProcessState state = ProcessState::running;
  int dying_signal = 0;  // if it is dumping core
  std::optional<TrainerFacts> trainer;
  bool is_yet_to_answer = false;
  MpiFacts mpi;
  StreamTail out;
  StreamTail err;
  std::optional<protocol::WorkerError> recorded_error;  // from torch's @record
  std::string crash_stack;                              // from Python's faulthandler
  std::vector<GpuFault> gpu_faults;
};

struct OomKill {
  bool hit_cgroup_limit = false;
  std::string detail;
};

struct NodeFacts {
  std::optional<OomKill> oom_kill;
  SharedMemory shm;
};

}  // namespace ddprun
