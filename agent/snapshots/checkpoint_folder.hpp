#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "agent/snapshots/piece_store.hpp"
#include "rendezvous/base/unique_fd.hpp"

namespace ddprun::snapshots {

// --checkpoint-dir, which any number of a job's nodes may share; docs/snapshots.md has its layout.
// Every call may block, and throws std::runtime_error with a reason that names the file.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(const std::string& path) : root_(path) {}

  // Creates the folder, and holds it for this job until destroyed. False if another job holds it.
  bool claim(const std::string& run);

  std::vector<Holding> list() const;
  Manifest read_manifest(const Id& id, int rank) const;
  // Fills the part's buffer, and checks its digest.
  void read_part(const Id& id, const Part& part) const;

  // Pieces of one snapshot. A piece counts once its manifest is there, which is written last.
  void write(const std::vector<Piece>& pieces);
  // Whether every rank's piece is here.
  bool has_whole(const Id& id) const;
  // Marks the snapshot as whole across all disks, and removes those that it makes needless.
  void seal(const Id& id);
  // Lets torch.distributed.checkpoint open the snapshot, if the pieces here are enough.
  void publish(const Id& id);

  // Grows as long as the disk works. Any thread may read it.
  std::uint64_t progress() const { return progress_; }

 private:
  using Path = std::filesystem::path;

  Path folder_of(const Id& id) const;
  std::map<Id, Path> folders() const;
  void write_once(const std::vector<Piece>& pieces);
  void write_part(const Path& path, std::string_view bytes);
  void write_file(const Path& path, const Path& draft, UniqueFd file, std::string_view bytes);
  void replace_file(const Path& path, std::string_view bytes);
  void remove_before(const Id& id, int sealed_to_keep);

  Path root_;
  UniqueFd lock_;
  std::atomic<std::uint64_t> progress_ = 0;
};

}  // namespace ddprun::snapshots
