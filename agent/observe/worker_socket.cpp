#include "agent/observe/worker_socket.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "agent/observe/error_sources.hpp"
#include "agent/process/proc_fs.hpp"
#include "agent/process/training_process.hpp"
#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace ddprun {
namespace {

// Behind a wrapper script, an error ends the job only through the wrapper's exit, since the wrapper
// may retry. A failed program that has not exited after this long is treated as stuck.
constexpr Duration exit_overdue = 2s;
constexpr Duration slowest_exit = 1min;

lifecycle::Observed first_step() { return {protocol::Notice{job_event::FirstStep{}}}; }

}  // namespace

WorkerSocket::WorkerSocket(net::EventLoop& loop, const std::string& name,
                           std::deque<Worker>& workers, EmitEvent emit, OnBreakpoint on_breakpoint)
    : loop_(loop),
      address_("@" + name),
      workers_(workers),
      emit_(std::move(emit)),
      on_breakpoint_(std::move(on_breakpoint)),
      listener_(net::Listener::local(loop, name)) {
  listener_->accept([this](std::unique_ptr<net::Stream> stream) { welcome(std::move(stream)); });
}

void WorkerSocket::welcome(std::unique_ptr<net::Stream> stream) {
  if (!stream->peer_is_own_user()) return;
  connections_.remove_if([](const Connection& each) { return each.is_closed; });
  Connection& connection = connections_.emplace_back();
  stream->read(
      {.on_data = [this, &connection](std::string_view bytes) { on_data(connection, bytes); },
       .on_closed = [this, &connection](const std::string&) { close(connection); }});
  connection.newcomer = std::move(stream);
}

void WorkerSocket::catch_up() {
  listener_->accept_now();
  for (const Connection& connection : connections_) {
    if (!connection.is_closed) connection.stream()->read_now();
  }
}

void WorkerSocket::on_data(Connection& connection, std::string_view bytes) {
  const auto route = [&](protocol::WorkerMessage message) {
    if (connection.registrant != nullptr) {
      on_message(*connection.worker, *connection.registrant, message);
    } else if (connection.is_closed) {
      return;
    } else if (auto* const breakpoint = std::get_if<protocol::Breakpoint>(&message)) {
      on_breakpoint(connection, std::move(*breakpoint));
    } else if (const auto* hello = std::get_if<protocol::Hello>(&message)) {
      on_hello(connection, *hello);
    } else {
      throw protocol::ProtocolError("no hello");
    }
  };
  if (connection.frames.take(bytes, protocol::decode_worker_message, route)) close(connection);
}

void WorkerSocket::on_hello(Connection& connection, const protocol::Hello& hello) {
  const auto worker =
      std::ranges::find(workers_, hello.rank, [](const Worker& each) { return each.facts.rank; });
  if (worker == workers_.end()) throw protocol::ProtocolError("no such rank");

  // The socket's peer pid is valid across pid namespaces, but older gVisor returns the caller's
  // pid.
  const int peer = connection.newcomer->peer_credentials().value_or(ucred{}).pid;
  const int pid = peer == getpid() ? hello.pid : peer;
  const bool in_background = hello.in_background ? *hello.in_background : runs_in_background(pid);
  // A wrapper may run any number of programs in turn; each one supersedes those that have ended.
  // The next stage of a pipeline is no later program, however late it starts.
  const std::uint64_t pipe =
      hello.stdin_pipe != 0
          ? hello.stdin_pipe
          : proc::find_number(proc::descriptor_target(pid, STDIN_FILENO), "pipe:[").value_or(0);
  const bool is_fed_by_pipe = pipe != 0 && pipe != worker->stdin_inode;
  worker->registrants.remove_if([&](const Registrant& each) {
    if (is_fed_by_pipe && each.facts.error && !each.facts.error->is_probe) return false;
    return !each.stream && each.process.has_ended() && (each.in_background || !in_background);
  });
  Registrant& registrant = worker->registrants.emplace_back(loop_);
  registrant.process = ProcessHandle::open(pid);
  registrant.stream = std::move(connection.newcomer);
  registrant.in_background = in_background;
  registrant.answers_questions = hello.answers_questions;
  registrant.tells_progress = hello.tells_progress;
  registrant.stack_signal = hello.stack_signal;
  registrant.facts = {pid, in_background, hello.answers_questions};
  connection.worker = &*worker;
  connection.registrant = &registrant;
}

// What the rank printed before it stopped is shown first.
void WorkerSocket::on_breakpoint(Connection& connection, protocol::Breakpoint breakpoint) {
  const auto worker = std::ranges::find(workers_, breakpoint.rank,
                                        [](const Worker& each) { return each.facts.rank; });
  if (worker == workers_.end()) throw protocol::ProtocolError("no such rank");
  for (const auto& channel : worker->channels) channel->catch_up();
  if (const int peer = connection.newcomer->peer_credentials().value_or(ucred{}).pid;
      peer != getpid())
    breakpoint.pid = peer;
  connection.is_closed = true;
  on_breakpoint_(std::move(connection.newcomer), breakpoint);
}

void WorkerSocket::on_message(Worker& worker, Registrant& registrant,
                              protocol::WorkerMessage& message) {
  TrainerFacts& facts = registrant.facts;
  std::visit(
      Overloaded{
          [&](protocol::Failing& failing) {
            if (failing.position_follows) registrant.owes_position = true;
            on_failing(worker, registrant, std::move(failing.error));
          },
          [&](protocol::Leaving) {
            if (facts.left_at) return;
            facts.err_when_left = worker.collect_facts().err;
            facts.left_at = Clock::now();
            emit_(lifecycle::WorkerChanged{});
          },
          [&](protocol::Answer& answer) { on_answer(worker, registrant, std::move(answer)); },
          [&](protocol::Posting& posting) {
            posting.rank = worker.facts.rank;
            emit_(std::move(posting));
          },
          [&](protocol::Lookup& lookup) {
            registrant.waiting_for.insert(lookup);
            emit_(std::move(lookup));
          },
          [&](const protocol::Pulse& pulse) {
            if (pulse.step_time && !(registrant.pulse && registrant.pulse->step_time))
              emit_(first_step());
            registrant.unanswered_polls = 0;
            registrant.pulse = pulse;
          },
          [&](Position& position) {
            registrant.owes_position = false;
            registrant.position = std::move(position);
          },
          [&](protocol::EarlyPosition& early) {
            registrant.early_position = std::move(early.position);
          },
          [&](protocol::FirstStep) { emit_(first_step()); },
          [&](protocol::RecentCollectives& recent) {
            registrant.recent_collectives = std::move(recent);
            registrant.recalled_at = Clock::now();
          },
          [&](protocol::Conclusion& conclusion) { emit_(std::move(conclusion)); },
          [&](protocol::Software& software) { emit_(lifecycle::Observed{std::move(software)}); },
          [](const auto&) {},
      },
      message);
}

void WorkerSocket::on_failing(const Worker& worker, Registrant& registrant,
                              protocol::WorkerError error) {
  if (registrant.facts.error) return;
  // A program may abort a group on purpose, and the watchdog then says nothing.
  if (error.is_on_stderr && error.blame != protocol::Blame::timed_out &&
      !watchdogs_error(worker.collect_facts().err.lines)) {
    return;
  }
  registrant.position.reset();
  registrant.facts.error = std::move(error);
  registrant.facts.error_at = Clock::now();
  if (registrant.facts.pid == worker.facts.pid) {
    emit_(lifecycle::WorkerFailed{.settle = true});
    return;
  }
  emit_(lifecycle::WorkerChanged{});
  await_exit(worker, registrant);
}

void WorkerSocket::await_exit(const Worker& worker, Registrant& registrant) {
  registrant.overdue.after(exit_overdue, [this, &worker, &registrant] {
    if (worker.trainer() != &registrant || registrant.process.has_ended()) return;
    // On a loaded machine, keep waiting for a busy process, so that a slow exit is not called
    // stuck.
    if (proc::is_busy(registrant.facts.pid) &&
        Clock::now() - registrant.facts.error_at < slowest_exit) {
      await_exit(worker, registrant);
    } else {
      emit_(lifecycle::WorkerFailed{});
    }
  });
}

void WorkerSocket::on_answer(Worker& worker, Registrant& registrant, protocol::Answer answer) {
  registrant.owes_answer = false;
  registrant.has_answered = true;
  registrant.swallows_sigterm = answer.swallows_sigterm;
  // An exception that was in flight once stays the best account of this rank.
  const std::optional<protocol::WorkerError>& known = registrant.facts.answer.in_flight;
  const bool is_news = answer.in_flight && (!known || known->summary != answer.in_flight->summary ||
                                            answer.in_flight->is_exit);
  const bool has_left = !known && answer.has_left_group != registrant.facts.answer.has_left_group;
  if (is_news || has_left) {
    registrant.facts.answer = std::move(answer);
    registrant.facts.answer_at = Clock::now();
  }
  if (std::exchange(worker.is_awaited, false) || is_news || has_left)
    emit_(lifecycle::WorkerChanged{});
}

void WorkerSocket::close(Connection& connection) {
  connection.is_closed = true;
  connection.newcomer.reset();
  if (Registrant* const registrant = std::exchange(connection.registrant, nullptr)) {
    registrant->stream.reset();
    registrant->closed_at = Clock::now();
    emit_(lifecycle::WorkerChanged{});
  }
}

void WorkerSocket::deliver(const protocol::Posting& posting) {
  for (Worker& worker : workers_) {
    for (Registrant& registrant : worker.registrants) {
      if (registrant.waiting_for.erase({posting.rank, posting.key}) > 0) registrant.send(posting);
    }
  }
}

}  // namespace ddprun
