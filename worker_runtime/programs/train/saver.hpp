#pragma once

#include <string>
#include <vector>

#include "worker_runtime/programs/train/options.hpp"
#include "worker_runtime/training/checkpoints.hpp"

namespace ddprun::runtime {

// Ties a trainer to --checkpoint-dir. Every rank reads, and rank 0 writes.
class Saver {
 public:
  // `identity` is what a run must share with a checkpoint to go on from it.
  Saver(Context& context, Trainer& trainer, const TrainOptions& options, Metadata identity);

  // All ranks must call it. Returns what is to be said.
  std::vector<std::string> resume();

  // Returns the file's name.
  std::string save();

 private:
  void check_identity(const Checkpoint& checkpoint) const;

  Context& context_;
  Trainer& trainer_;
  CheckpointFolder folder_;
  int kept_;
  Metadata identity_;
};

}  // namespace ddprun::runtime
