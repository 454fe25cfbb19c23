#include "agent/observe/mpi_watch.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "agent/frameworks/mpi/foreign_pmi.hpp"
#include "agent/observe/mpi_failures.hpp"
#include "agent/observe/native_calls.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {
namespace {

std::vector<int> processes_of(const std::deque<Worker>& workers) {
  std::vector<int> all;
  for (const Worker& worker : workers) {
    if (!worker.is_alive() || worker.process.pid() == 0) continue;
    for (const int pid : proc::family_of(worker.process.pid())) all.push_back(pid);
  }
  return all;
}

}  // namespace

MpiWatch::MpiWatch(net::EventLoop& loop, Console& console, std::deque<Worker>& workers,
                   const protocol::Assignment& node, const std::string& host,
                   const std::string& directory, EmitEvent emit,
                   std::function<void(const std::string& path)> on_leftover)
    : loop_(loop),
      console_(console),
      workers_(workers),
      emit_(std::move(emit)),
      service_(loop, {.assignment = node,
                      .host = host,
                      .directory = directory,
                      .processes = [this] { return processes_of(workers_); },
                      .on_event = [this](auto& event) { on_event(event); },
                      .on_leftover = std::move(on_leftover),
                      .emit = emit_}) {
  look_for_foreign_pmi(1s);
}

// A script's program is known only once it runs, which may be after a long preparation.
void MpiWatch::look_for_foreign_pmi(Duration pause) {
  next_look_.after(pause, [this, pause] {
    const auto has_joined = [](auto& each) {
      return each.facts.mpi.stage != MpiFacts::Stage::unused;
    };
    if (std::ranges::any_of(workers_, has_joined)) return;
    // The hook checks a Python program's world, and what that program starts may be meant to be
    // alone.
    const bool runs_python = std::ranges::any_of(workers_, [](const Worker& each) {
      return each.trainer() != nullptr && each.trainer()->stream;
    });
    const auto look = [processes = runs_python
                                       ? std::vector<int>()
                                       : processes_of(workers_)]() -> std::optional<std::string> {
      for (const int pid : processes) {
        if (auto library = mpi::foreign_pmi_of_process(pid)) return library;
      }
      return std::nullopt;
    };
    net::run_in_background(loop_, lifetime_, look, [this, pause](const auto& library) {
      if (library) {
        refuse(*library);
      } else {
        look_for_foreign_pmi(std::min<Duration>(2 * pause, 1min));
      }
    });
  });
}

void MpiWatch::refuse(const std::string& foreign_pmi) {
  for (Worker& worker : workers_) {
    if (worker.facts.mpi.stage == MpiFacts::Stage::unused && !worker.facts.exit)
      fail(worker, {MpiFailure::Kind::foreign_pmi, 0, foreign_pmi});
  }
}

void MpiWatch::on_event(const mpi::RankEvent& event) {
  using Kind = mpi::RankEvent::Kind;
  if (event.kind == Kind::missed) {
    give_up_on(event.rank);
    return;
  }
  const auto worker =
      std::ranges::find(workers_, event.rank, [](const Worker& each) { return each.facts.rank; });
  if (worker == workers_.end()) return;
  MpiFacts& facts = worker->facts.mpi;
  switch (event.kind) {
    case Kind::joined:
      facts.stage = MpiFacts::Stage::joined;
      facts.tells_finalize_late = event.is_of_pmi_1;
      if (never_joined_) give_up_on(*never_joined_);
      break;
    case Kind::finalized: facts.stage = MpiFacts::Stage::finalized; break;
    case Kind::complained:
      facts.complaint = event.text;
      if (facts.failure) emit_(lifecycle::WorkerChanged{});
      show(event);
      break;
    case Kind::aborted: fail(*worker, {MpiFailure::Kind::aborted, event.code, event.text}); break;
    case Kind::unserved: fail(*worker, {MpiFailure::Kind::unserved, 0, event.text}); break;
    case Kind::missed: break;
  }
}

// Every rank tends to say the same, and mpirun too shows only the first.
void MpiWatch::show(const mpi::RankEvent& complaint) {
  constexpr int most_complaints = 4;
  constexpr std::size_t most_bytes = 4000;
  if (++complaints_ > most_complaints) return;
  for (const std::string& line : split(complaint.text.substr(0, most_bytes), '\n')) {
    if (line.find_first_not_of("- ") != std::string::npos)
      console_.say(fmt::format("MPI on rank {}: {}", complaint.rank, line));
  }
}

bool MpiWatch::on_finished(Worker& worker) {
  if (printed_mpi_abort(worker.collect_facts(), Clock::now())) return true;
  MpiFacts& facts = worker.facts.mpi;
  if (facts.stage == MpiFacts::Stage::unused) {
    never_joined_ = worker.facts.rank;
    give_up_on(worker.facts.rank);
  } else if (facts.stage == MpiFacts::Stage::joined && facts.tells_finalize_late) {
    suspicion_.after(1s, [this, &worker] { see_whether_missed(worker); });
  } else if (facts.stage == MpiFacts::Stage::joined && !facts.failure) {
    facts.failure = {MpiFailure::Kind::never_finalized, 0, "", Clock::now()};
  }
  return facts.failure.has_value();
}

// Had that rank finalized, no other could be in a collective or a receive.
void MpiWatch::see_whether_missed(Worker& gone) {
  std::vector<int> peers;
  for (const Worker& worker : workers_) {
    if (worker.is_in_mpi()) peers.push_back(worker.training_pid());
  }
  const auto is_any_waiting = [peers] {
    return std::ranges::any_of(peers, [](int pid) {
      const SeenCall call = find_native_call(pid, true);
      return (call.kind == NativeCall::collective || call.kind == NativeCall::receive) &&
             call.name != "MPI_Finalize";
    });
  };
  net::run_in_background(loop_, lifetime_, is_any_waiting, [this, &gone](bool is_missed) {
    if (is_missed) fail(gone, {MpiFailure::Kind::never_finalized});
  });
}

// MPI_Init and MPI_Finalize wait for every rank, so those in them would wait for ever.
void MpiWatch::give_up_on(int rank) {
  for (Worker& worker : workers_) {
    if (worker.is_alive() && worker.facts.mpi.stage == MpiFacts::Stage::joined)
      fail(worker, {MpiFailure::Kind::misses_rank, rank});
  }
}

void MpiWatch::fail(Worker& worker, MpiFailure failure) {
  if (worker.facts.mpi.failure) return;
  failure.at = Clock::now();
  worker.facts.mpi.failure = std::move(failure);
  emit_(lifecycle::WorkerFailed{.settle = true});
}

}  // namespace ddprun
