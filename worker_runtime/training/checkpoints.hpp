#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "worker_runtime/training/safetensors.hpp"

namespace ddprun::runtime {

struct Checkpoint {
  std::int64_t step = 0;
  Metadata metadata;
  std::vector<Tensor> tensors;
};

// A folder of files named step-NNNNNNNNN.safetensors. Everything throws Error.
class CheckpointFolder {
 public:
  struct Found {
    std::optional<Checkpoint> newest_good;
    std::vector<std::string> skipped;  // each newer one, and what is wrong with it
  };

  explicit CheckpointFolder(std::filesystem::path directory) : directory_(std::move(directory)) {}

  // Creates the folder, and finds out now whether it can be written.
  void prepare() const;

  Found find();

  // The file appears whole or not at all, and is on the disk when this returns. Only then are all
  // but `kept` of the checkpoints up to it deleted. Those that `find` skipped do not count.
  void save(Checkpoint checkpoint, int kept);

  std::filesystem::path path_of(std::int64_t step) const;

 private:
  std::vector<std::int64_t> steps() const;  // the newest first

  std::filesystem::path directory_;
  std::set<std::int64_t> damaged_steps_;
};

}  // namespace ddprun::runtime
