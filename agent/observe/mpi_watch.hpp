#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "agent/frameworks/mpi/service.hpp"
#include "agent/observe/worker_socket.hpp"
#include "agent/output/console.hpp"

namespace ddprun {

// Serves the workers' MPI libraries, and turns what those tell into facts about the workers.
class MpiWatch {
 public:
  // Throws std::system_error.
  MpiWatch(net::EventLoop& loop, Console& console, std::deque<Worker>& workers,
           const protocol::Assignment& node, const std::string& host, const std::string& directory,
           EmitEvent emit, std::function<void(const std::string& path)> on_leftover);

  mpi::Service& service() { return service_; }

  // Call when a worker has exited with 0. Returns whether that is a failure.
  bool on_finished(Worker& worker);

  // Fails the workers that are not in the world, since their MPI goes through this library.
  void refuse(const std::string& foreign_pmi);

 private:
  void on_event(const mpi::RankEvent& event);
  void show(const mpi::RankEvent& complaint);
  void look_for_foreign_pmi(Duration pause);
  void see_whether_missed(Worker& gone);
  void give_up_on(int rank);
  void fail(Worker& worker, MpiFailure failure);

  net::EventLoop& loop_;
  Console& console_;
  std::deque<Worker>& workers_;
  EmitEvent emit_;
  std::optional<int> never_joined_;  // a rank that has exited so
  int complaints_ = 0;
  mpi::Service service_;
  net::Timer suspicion_{loop_};
  net::Timer next_look_{loop_};
  net::Lifetime lifetime_;
};

}  // namespace ddprun
