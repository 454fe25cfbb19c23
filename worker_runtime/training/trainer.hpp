#pragma once

#include <cstdint>
#include <vector>

#include "worker_runtime/training/dataset.hpp"
#include "worker_runtime/training/mlp.hpp"
#include "worker_runtime/training/random.hpp"

namespace ddprun::runtime {

struct TrainingRecipe {
  std::vector<int> hidden{256, 128, 100};
  int classes = 10;
  int batch_size = 256;  // over all ranks
  float weight_decay = 0.01F;
  std::uint64_t seed = 1;

  std::vector<int> widths(int features) const;
};

// Data-parallel training with AdamW. Every rank draws the same batches and takes its share of each,
// so the number of ranks changes nothing but the rounding.
class Trainer {
 public:
  Trainer(Backend& backend, const Placement& placement, const Dataset& dataset,
          const TrainingRecipe& recipe);

  int steps_per_epoch() const { return (train_.count - 1) / recipe_.batch_size + 1; }

  // Leaves the gradient of the next batch's mean loss on every rank.
  void compute_gradients();
  void update(float learning_rate);

  // Of the last batch. It waits for the device.
  float loss();

  // All ranks must call it.
  double test_accuracy();

  Mlp& model() { return model_; }

 private:
  struct Part {
    Part(Device& device, const LabelledImages& images);

    DeviceArray<std::uint8_t> pixels;
    DeviceArray<std::uint8_t> labels;
    int count;
    std::vector<std::int32_t> order;
    DeviceArray<std::int32_t> order_on_device;
  };

  Batch own_share(const Part& part, int first, int count) const;

  Backend& backend_;
  const Placement& placement_;
  TrainingRecipe recipe_;
  int features_;
  Part train_;
  Part test_;
  Mlp model_;
  DeviceArray<float> mean_;
  DeviceArray<float> variance_;
  Random random_;
  int next_example_ = 0;
  int last_batch_size_ = 1;
  std::int64_t updates_ = 0;
};

}  // namespace ddprun::runtime
