#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/snapshots/checkpoint_folder.hpp"
#include "rendezvous/net/event_loop.hpp"

namespace ddprun::snapshots {

// Works on --checkpoint-dir away from the event loop. Callbacks come on the loop, with an empty
// `problem` for success.
class DiskWorker {
 public:
  using Done = std::function<void(const std::string& problem)>;

  struct Survey {
    std::vector<Holding> holdings;
    std::string problem;
    bool is_taken = false;  // by another job
  };
  struct LastSave {
    std::optional<Id> id;  // the newest of which this node has written its pieces
    std::string problem;
  };

  DiskWorker(net::EventLoop& loop, const std::string& path);

  void survey(const std::string& run, Duration patience, std::function<void(Survey)> done);
  void load(const Id& id, int rank, PieceStore& store, bool is_own, const Done& done);

  // These three take turns.
  void save(std::vector<Piece> pieces, Done done);
  void seal(const Id& id, bool publishes);
  // At the job's end, when nobody can say any more which is whole: the snapshots, newest first,
  // until one is. Gives up if the disk stands still.
  void save_last(std::vector<std::vector<Piece>> snapshots, std::function<void(LastSave)> done);

 private:
  struct Task {
    std::function<void(CheckpointFolder&)> work;
    Done done;
  };

  void run(Task task);
  void enqueue(Task task);
  void run_next();
  void watch_progress(const Done& give_up);

  net::EventLoop& loop_;
  std::string path_;
  std::shared_ptr<CheckpointFolder> folder_;
  bool is_surveying_ = false;
  std::deque<Task> queue_;  // the first is under way
  net::Timer patience_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun::snapshots
