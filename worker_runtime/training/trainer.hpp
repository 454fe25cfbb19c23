#pragma once

#include <cstdint>
#include <vector>

#include "worker_runtime/training/dataset.hpp"
#include "worker_runtime/training/mlp.hpp"
#include "worker_runtime/training/safetensors.hpp"

namespace ddprun::runtime {

struct TrainingRecipe {
  std::vector<int> hidden{256, 128, 100};
  int classes = 10;
  int batch_size = 256;  // in one backward pass, over all ranks
  float weight_decay = 0.01F;
  float clip_norm = 0;  // zero: gradients are not clipped
  std::uint64_t seed = 1;
  // Shares may differ in size, so each is scaled by the whole step's examples and then summed.
  GradientOptions gradients{.reduction = Reduction::sum};

  std::vector<int> widths(int features) const;
};

// Data-parallel training with AdamW. Every rank draws the same batches and takes its share of each,
// so the number of ranks changes nothing but the rounding. The batches follow from the seed and the
// number of steps taken, so the tensors and that number are all its state.
class Trainer {
 public:
  Trainer(Context& context, const Dataset& dataset, const TrainingRecipe& recipe);

  int examples_per_step() const { return examples_per_step_; }
  int steps_per_epoch() const { return (train_.count - 1) / examples_per_step_ + 1; }
  std::int64_t steps_taken() const { return steps_taken_; }

  // The examples of the next step, over all ranks.
  std::vector<std::int32_t> next_examples();
  int next_example_count() const;

  // Leaves the gradient of their mean loss on every rank.
  void compute_gradients();
  void update(float learning_rate);

  // This rank's share of the last step's mean loss. It waits for the device.
  float own_loss();

  // All ranks must call it.
  double test_accuracy();

  // The parameters under PyTorch's names, and AdamW's moments of each.
  std::vector<Tensor> tensors();
  // Throws Error unless they are all there, in the right shapes.
  void restore(const std::vector<Tensor>& stored, std::int64_t steps_taken);

  // The same, for a State, which restores them itself.
  std::vector<Buffer> arrays() { return {model_.parameters(), mean_, variance_}; }
  void resume_at(std::int64_t steps_taken) { steps_taken_ = steps_taken; }

  Mlp& model() { return model_; }
  const Gradients& gradients() const { return gradients_; }

 private:
  struct Part {
    Part(Device& device, const LabelledImages& images);

    DeviceArray<std::uint8_t> pixels;
    DeviceArray<std::uint8_t> labels;
    int count;
    std::vector<std::int32_t> order;
    DeviceArray<std::int32_t> order_on_device;
  };

  std::vector<std::pair<std::string, DeviceArray<float>*>> state_arrays();
  int next_offset() const;
  void shuffle_for_next_step();
  Batch own_share(const Part& part, int first, int count) const;

  Context& context_;
  TrainingRecipe recipe_;
  int features_;
  int examples_per_step_;
  Part train_;
  Part test_;
  Mlp model_;
  Gradients gradients_;
  DeviceArray<float> mean_;
  DeviceArray<float> variance_;
  DeviceArray<float> clip_scratch_;
  std::int64_t shuffled_epoch_ = -1;
  int last_example_count_ = 1;
  std::int64_t steps_taken_ = 0;
};

}  // namespace ddprun::runtime
