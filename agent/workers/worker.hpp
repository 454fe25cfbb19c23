#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "agent/output/channel.hpp"
#include "agent/process/process_handle.hpp"
#include "agent/workers/worker_facts.hpp"
#include "rendezvous/net/sockets.hpp"

namespace ddprun {

// One of a worker's processes that has registered on the agent's socket.
struct Registrant {
  explicit Registrant(net::EventLoop& loop) : overdue(loop) {}

  void send(const protocol::WorkerMessage& message) const;

  // Each does nothing while its previous request is unanswered.
  void ask_for_pulse();
  void ask_for_position();
  bool is_asked_for_position() const { return owes_position && stream; }

  ProcessHandle process;
  std::unique_ptr<net::Stream> stream;  // null once it is closed
  std::optional<TimePoint> closed_at;
  bool in_background = false;
  bool answers_questions = false;
  bool owes_answer = false;
  bool has_answered = false;
  bool tells_progress = false;
  bool swallows_sigterm = false;
  int stack_signal = 0;
  int unanswered_polls = 0;
  bool owes_position = false;
  std::optional<protocol::Pulse> pulse;
  std::optional<Position> position;  // told since it was last asked, or since it failed
  std::optional<Position> early_position;
  std::optional<protocol::RecentCollectives> recent_collectives;
  TimePoint recalled_at;
  TrainerFacts facts;
  std::set<protocol::Lookup> waiting_for;
  net::Timer overdue;
};

// One rank on this node.
struct Worker {
  struct Files {
    std::string error_file;
    std::string crash_file;
  };

  // The keeper was asked to spawn the worker, and has not reported an exit or a spawn failure.
  bool is_alive() const { return is_ordered && !facts.exit && facts.spawn_error == 0; }

  bool is_in_mpi() const { return is_alive() && facts.mpi.stage == MpiFacts::Stage::joined; }

  // The registrant that does the training: a live one in the foreground, else any live one, else
  // the last. Null if there is none.
  const Registrant* trainer() const;
  Registrant* trainer() { return const_cast<Registrant*>(std::as_const(*this).trainer()); }

  // Whether it is computing or loading, and has not failed yet.
  bool is_busy() const;
  bool is_dying() const;
  void ask_about_exceptions();

  // `facts`, with the process's state, the trainer's messages and the output brought up to date.
  WorkerFacts collect_facts() const;

  launcher_link::RankStatus status() const;

  // The training process, which may be below a wrapper script. The exit status is the wrapper's.
  int training_pid() const;

  WorkerFacts facts;
  Files files;
  std::uint64_t stdin_inode = 0;
  bool is_ordered = false;
  ProcessHandle process;
  std::vector<std::unique_ptr<Channel>> channels;
  std::list<Registrant> registrants;
  Finding last_finding = Finding::running;
  bool is_awaited = false;  // reported as not having answered, so the verdict may wait for it
};

}  // namespace ddprun
