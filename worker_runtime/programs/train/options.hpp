#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "worker_runtime/training/trainer.hpp"

namespace ddprun::runtime {

struct TrainOptions {
  std::string help;  // if set, it was asked for and is all there is to do

  std::string data;  // empty: Fashion-MNIST if it is installed
  bool generated = false;
  TrainingRecipe recipe;
  int epochs = 5;
  std::int64_t steps = 0;  // zero: as many as the epochs take
  float learning_rate = 0.002F;
  std::string schedule = "cosine";
  double timeout_seconds = 600;

  std::string checkpoint_dir;         // empty: none are read or written
  std::int64_t checkpoint_every = 0;  // zero: each epoch
  int checkpoints_kept = 3;
};

// Throws an Error with exit code 2.
TrainOptions parse_train_options(int argc, const char* const* argv);

}  // namespace ddprun::runtime
