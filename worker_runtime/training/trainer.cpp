#include "worker_runtime/training/trainer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include <fmt/core.h>

#include "worker_runtime/training/random.hpp"

namespace ddprun::runtime {
namespace {

// PyTorch's defaults.
constexpr double beta1 = 0.9;
constexpr double beta2 = 0.999;
constexpr float epsilon = 1e-8F;

std::vector<std::int32_t> in_sequence(int count) {
  std::vector<std::int32_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

TrainingRecipe fitted_to(const Dataset& dataset, TrainingRecipe recipe) {
  recipe.batch_size = std::min(recipe.batch_size, dataset.train.count());
  return recipe;
}

std::vector<std::size_t> sizes_of(const Mlp& model) {
  std::vector<std::size_t> sizes;
  for (const TensorLayout& tensor : model.tensors()) sizes.push_back(tensor.count);
  return sizes;
}

}  // namespace

std::vector<int> TrainingRecipe::widths(int features) const {
  std::vector<int> all{features};
  all.insert(all.end(), hidden.begin(), hidden.end());
  all.push_back(classes);
  return all;
}

Trainer::Part::Part(Device& device, const LabelledImages& images)
    : pixels(device, images.pixels),
      labels(device, images.labels),
      count(images.count()),
      order(in_sequence(count)),
      order_on_device(device, order) {}

Trainer::Trainer(Context& context, const Dataset& dataset, const TrainingRecipe& recipe)
    : context_(context),
      recipe_(fitted_to(dataset, recipe)),
      features_(dataset.features),
      examples_per_step_(static_cast<int>(
          std::min<std::int64_t>(std::int64_t{recipe_.batch_size} * recipe.gradients.accumulation,
                                 dataset.train.count()))),
      train_(context.device(), dataset.train),
      test_(context.device(), dataset.test),
      model_(context.device(), recipe.widths(features_),
             recipe_.batch_size / context.world_size() + 1, recipe.seed),
      gradients_(context, sizes_of(model_), recipe.gradients),
      mean_(context.device(), model_.parameters().size()),
      variance_(context.device(), model_.parameters().size()),
      clip_scratch_(context.device(), clip_scratch_size) {
  context.communicator().broadcast(model_.parameters(), 0).wait();
}

int Trainer::next_offset() const {
  return static_cast<int>(steps_taken_ % steps_per_epoch()) * examples_per_step_;
}

int Trainer::next_example_count() const {
  return std::min(examples_per_step_, train_.count - next_offset());
}

void Trainer::shuffle_for_next_step() {
  const std::int64_t epoch = steps_taken_ / steps_per_epoch();
  if (std::exchange(shuffled_epoch_, epoch) == epoch) return;
  constexpr std::uint64_t odd_and_irregular = 0x9e3779b97f4a7c15;
  train_.order = in_sequence(train_.count);
  Random(~recipe_.seed + epoch * odd_and_irregular).shuffle(train_.order);
  train_.order_on_device.upload(train_.order);
}

std::vector<std::int32_t> Trainer::next_examples() {
  shuffle_for_next_step();
  const auto first = train_.order.begin() + next_offset();
  return {first, first + next_example_count()};
}

Batch Trainer::own_share(const Part& part, int first, int count) const {
  const auto boundary = [&](std::int64_t rank) {
    return static_cast<int>(count * rank / context_.world_size());
  };
  return {.examples = {part.pixels.data(), part.labels.data(), features_},
          .chosen = part.order_on_device.data() + first + boundary(context_.rank()),
          .rows = boundary(context_.rank() + 1) - boundary(context_.rank())};
}

void Trainer::compute_gradients() {
  shuffle_for_next_step();
  last_example_count_ = next_example_count();
  model_.clear_totals();
  int done = 0;
  do {
    const int count = std::min(recipe_.batch_size, last_example_count_ - done);
    model_.backpropagate(own_share(train_, next_offset() + done, count),
                         1 / static_cast<float>(last_example_count_), gradients_);
    done += count;
  } while (!gradients_.finish());
}

void Trainer::update(float learning_rate) {
  Kernels& kernels = kernels_of(context_.device());
  const DeviceArray<float>& gradients = gradients_.all();
  AdamWState state{model_.parameters().data(), gradients.data(), mean_.data(), variance_.data()};
  if (recipe_.clip_norm > 0) {
    kernels.find_clip_factor(gradients.data(), gradients.size(), recipe_.clip_norm,
                             clip_scratch_.data());
    state.clip_factor = clip_scratch_.data();
  }
  const auto step = static_cast<double>(++steps_taken_);
  kernels.adamw(
      state, gradients.size(),
      {.learning_rate = learning_rate,
       .beta1 = static_cast<float>(beta1),
       .beta2 = static_cast<float>(beta2),
       .epsilon = epsilon,
       .weight_decay = recipe_.weight_decay,
       .first_correction = static_cast<float>(1 / (1 - std::pow(beta1, step))),
       .second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, step)))});
}

float Trainer::own_loss() {
  return model_.totals().download().front() / static_cast<float>(last_example_count_);
}

double Trainer::test_accuracy() {
  model_.clear_totals();
  for (int first = 0; first < test_.count;) {
    const int count = std::min(recipe_.batch_size, test_.count - first);
    model_.score(own_share(test_, first, count));
    first += count;
  }
  context_.communicator().all_reduce(model_.totals()).wait();
  return static_cast<double>(model_.totals().download().back()) / test_.count;
}

std::vector<std::pair<std::string, DeviceArray<float>*>> Trainer::state_arrays() {
  return {
      {"", &model_.parameters()}, {"adamw.exp_avg.", &mean_}, {"adamw.exp_avg_sq.", &variance_}};
}

std::vector<Tensor> Trainer::tensors() {
  std::vector<Tensor> all;
  for (const auto& [prefix, array] : state_arrays()) {
    for (const TensorLayout& layout : model_.tensors())
      all.push_back(
          {prefix + layout.name, layout.shape, array->download(layout.offset, layout.count)});
  }
  return all;
}

void Trainer::restore(const std::vector<Tensor>& stored, std::int64_t steps_taken) {
  for (const auto& [prefix, array] : state_arrays()) {
    std::vector<float> values;
    for (const TensorLayout& layout : model_.tensors()) {
      const auto tensor = std::ranges::find(stored, prefix + layout.name, &Tensor::name);
      if (tensor == stored.end() || tensor->shape != layout.shape)
        throw Error(
            fmt::format("the checkpoint has no {}{} of this model's shape", prefix, layout.name));
      values.insert(values.end(), tensor->values.begin(), tensor->values.end());
    }
    array->upload(values);
  }
  steps_taken_ = steps_taken;
}

}  // namespace ddprun::runtime
