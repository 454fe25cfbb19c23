#include "worker_runtime/training/trainer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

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

Trainer::Trainer(Backend& backend, const Placement& placement, const Dataset& dataset,
                 const TrainingRecipe& recipe)
    : backend_(backend),
      placement_(placement),
      recipe_(fitted_to(dataset, recipe)),
      features_(dataset.features),
      train_(*backend.device, dataset.train),
      test_(*backend.device, dataset.test),
      model_(backend, recipe.widths(features_), recipe_.batch_size / placement.world_size + 1,
             recipe.seed),
      mean_(*backend.device, model_.parameter_count()),
      variance_(*backend.device, model_.parameter_count()),
      random_(~recipe.seed) {
  backend.communicator->broadcast(model_.parameters().data(), model_.parameter_count(), 0);
}

Batch Trainer::own_share(const Part& part, int first, int count) const {
  const auto boundary = [&](std::int64_t rank) {
    return static_cast<int>(count * rank / placement_.world_size);
  };
  return {.examples = {part.pixels.data(), part.labels.data(), features_},
          .chosen = part.order_on_device.data() + first + boundary(placement_.rank),
          .rows = boundary(placement_.rank + 1) - boundary(placement_.rank)};
}

void Trainer::compute_gradients() {
  if (next_example_ == 0) {
    random_.shuffle(train_.order);
    train_.order_on_device.upload(train_.order);
  }
  last_batch_size_ = std::min(recipe_.batch_size, train_.count - next_example_);
  // Shares may differ in size, so each is scaled by the whole batch and the results are summed.
  model_.backpropagate(own_share(train_, next_example_, last_batch_size_),
                       1 / static_cast<float>(last_batch_size_));
  backend_.communicator->all_reduce_sum(model_.gradients().data(), model_.gradients().size());
  next_example_ = (next_example_ + last_batch_size_) % train_.count;
}

void Trainer::update(float learning_rate) {
  const auto step = static_cast<double>(++updates_);
  backend_.kernels->adamw(
      {model_.parameters().data(), model_.gradients().data(), mean_.data(), variance_.data()},
      model_.parameter_count(),
      {.learning_rate = learning_rate,
       .beta1 = static_cast<float>(beta1),
       .beta2 = static_cast<float>(beta2),
       .epsilon = epsilon,
       .weight_decay = recipe_.weight_decay,
       .first_correction = static_cast<float>(1 / (1 - std::pow(beta1, step))),
       .second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, step)))});
}

float Trainer::loss() {
  return model_.gradients().download(model_.parameter_count(), 1).front() /
         static_cast<float>(last_batch_size_);
}

double Trainer::test_accuracy() {
  backend_.kernels->clear(model_.totals(), Mlp::totals_count);
  for (int first = 0; first < test_.count;) {
    const int count = std::min(recipe_.batch_size, test_.count - first);
    model_.score(own_share(test_, first, count));
    first += count;
  }
  backend_.communicator->all_reduce_sum(model_.totals(), Mlp::totals_count);
  return static_cast<double>(model_.gradients().download(model_.parameter_count() + 1, 1).front()) /
         test_.count;
}

}  // namespace ddprun::runtime
