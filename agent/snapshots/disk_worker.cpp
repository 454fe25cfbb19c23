#include "agent/snapshots/disk_worker.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "rendezvous/net/background.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::snapshots {
namespace {

// The node's own pieces come first: on a shared disk, the others' are then mostly there.
void write_last(CheckpointFolder& folder, std::vector<Piece> pieces) {
  std::ranges::stable_sort(pieces, {}, &Piece::is_copy);
  folder.write(pieces);
  const Id& id = pieces.front().manifest.id;
  if (folder.has_whole(id)) folder.seal(id);
  folder.publish(id);
}

}  // namespace

DiskWorker::DiskWorker(net::EventLoop& loop, const std::string& path)
    : loop_(loop),
      path_(path),
      folder_(std::make_shared<CheckpointFolder>(path)),
      patience_(loop) {}

void DiskWorker::run(Task task) {
  const auto work = [folder = folder_, inner = std::move(task.work)]() -> std::string {
    try {
      inner(*folder);
      return "";
    } catch (const std::exception& error) {
      return error.what();
    }
  };
  net::run_in_background(loop_, lifetime_, work, std::move(task.done));
}

void DiskWorker::enqueue(Task task) {
  queue_.push_back(std::move(task));
  if (queue_.size() == 1) run_next();
}

void DiskWorker::run_next() {
  run({std::move(queue_.front().work), [this](const std::string& problem) {
         const Done done = std::move(queue_.front().done);
         queue_.pop_front();
         if (!queue_.empty()) run_next();
         done(problem);
       }});
}

void DiskWorker::survey(const std::string& run_id, Duration patience,
                        std::function<void(Survey)> done) {
  const auto pending = std::make_shared<std::function<void(Survey)>>(std::move(done));
  const auto answer = [pending](Survey survey) {
    if (*pending) std::exchange(*pending, nullptr)(std::move(survey));
  };
  patience_.after(patience, [=, this] { answer({.problem = path_ + " does not answer"}); });
  if (std::exchange(is_surveying_, true)) return;
  const auto found = std::make_shared<Survey>();
  run({[=](CheckpointFolder& folder) {
         found->is_taken = !folder.claim(run_id);
         if (!found->is_taken) found->holdings = folder.list();
       },
       [=, this](const std::string& problem) {
         is_surveying_ = false;
         found->problem = problem;
         answer(*found);
       }});
}

void DiskWorker::load(const Id& id, int rank, PieceStore& store, bool is_own, const Done& done) {
  const auto manifest = std::make_shared<Manifest>();
  const auto read_parts = [=, this, &store] {
    const PieceStore::Gap gap = store.gap_for({*manifest});
    if (!gap.problem.empty()) {
      done(gap.problem);
      return;
    }
    run({[=](CheckpointFolder& folder) {
           for (const Part& part : gap.missing) folder.read_part(id, part);
         },
         [=, &store](const std::string& problem) {
           if (problem.empty()) store.fill(gap, {*manifest}, [=](int) { return is_own; });
           done(problem);
         }});
  };
  run({[=](CheckpointFolder& folder) { *manifest = folder.read_manifest(id, rank); },
       [=](const std::string& problem) { problem.empty() ? read_parts() : done(problem); }});
}

void DiskWorker::save(std::vector<Piece> pieces, Done done) {
  enqueue({[held = std::move(pieces)](CheckpointFolder& folder) { folder.write(held); },
           std::move(done)});
}

void DiskWorker::seal(const Id& id, bool publishes) {
  enqueue({[=](CheckpointFolder& folder) {
             folder.seal(id);
             if (publishes || !folder.has_whole(id)) folder.publish(id);
           },
           [](const std::string&) {}});
}

void DiskWorker::save_last(std::vector<std::vector<Piece>> snapshots,
                           std::function<void(LastSave)> done) {
  const auto saved = std::make_shared<std::optional<Id>>();
  const auto work = [saved, all = std::move(snapshots)](CheckpointFolder& folder) {
    for (const std::vector<Piece>& pieces : all) {
      if (*saved && folder.has_whole(**saved)) return;
      try {
        write_last(folder, pieces);
      } catch (const std::runtime_error&) {
        // The node that completed the newer one has removed this one's folder.
        if (!*saved || !folder.has_whole(**saved)) throw;
      }
      if (!*saved) *saved = pieces.front().manifest.id;
    }
  };
  enqueue({work, [this, saved, done](const std::string& problem) {
             patience_.cancel();
             done({*saved, problem});
           }});
  watch_progress([this, done = std::move(done)](const std::string& problem) {
    lifetime_.renew();
    done({.problem = problem});
  });
}

void DiskWorker::watch_progress(const Done& give_up) {
  patience_.after(2 * timing::file_system, [=, this, before = folder_->progress()] {
    if (folder_->progress() == before) {
      give_up(path_ + " does not answer");
    } else {
      watch_progress(give_up);
    }
  });
}

}  // namespace ddprun::snapshots
