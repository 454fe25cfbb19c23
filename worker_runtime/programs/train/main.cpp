#include <cmath>
#include <cstdio>
#include <numbers>

#include <fmt/core.h>

#include "rendezvous/protocol/text.hpp"
#include "worker_runtime/context/context.hpp"
#include "worker_runtime/programs/train/options.hpp"
#include "worker_runtime/training/progress.hpp"

namespace ddprun::runtime {
namespace {

constexpr const char* fashion_mnist = "/usr/share/datasets/fashion-mnist";
// Reading the loss makes the host wait for a GPU. Never reading it would let the queue of launches
// fill up behind a stuck collective, and block where no timeout can see it.
constexpr int steps_between_looks = 8;

void say(const Context& context, const std::string& line) {
  if (context.rank() != 0) return;
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

Dataset choose_dataset(const Context& context, const TrainOptions& options) {
  std::error_code ignored;
  if (options.generated ||
      (options.data.empty() && !std::filesystem::exists(fashion_mnist, ignored))) {
    say(context, options.generated
                     ? "data: a generated task"
                     : "data: a generated task, because Fashion-MNIST is not installed "
                       "(install Debian's dataset-fashion-mnist, or give --data DIR)");
    return generate_dataset(options.recipe.classes);
  }
  Dataset dataset =
      load_dataset(options.data.empty() ? fashion_mnist : options.data, options.recipe.classes);
  say(context, fmt::format("data: {}, {} training and {} test images",
                           options.data.empty() ? "Fashion-MNIST" : printable(options.data),
                           dataset.train.count(), dataset.test.count()));
  return dataset;
}

std::string describe_model(const TrainOptions& options, int features) {
  std::vector<std::string> widths;
  for (const int width : options.recipe.widths(features)) widths.push_back(std::to_string(width));
  return join(widths, "-");
}

void require_same_work(Context& context, const TrainOptions& options, const Dataset& dataset) {
  const TrainingRecipe& recipe = options.recipe;
  context.require_same("data", dataset.fingerprint(), "give every node the same files");
  context.require_same(
      "options",
      fmt::format("({}, {} epochs, {} steps, batch {}, {} lr {}, decay {}, seed {})",
                  describe_model(options, dataset.features), options.epochs, options.steps,
                  recipe.batch_size, options.schedule, options.learning_rate, recipe.weight_decay,
                  recipe.seed),
      "give train the same arguments on every node");
}

float learning_rate_at(std::int64_t steps_done, std::int64_t total_steps,
                       const TrainOptions& options) {
  if (options.schedule == "constant") return options.learning_rate;
  const double angle =
      std::numbers::pi * static_cast<double>(steps_done) / static_cast<double>(total_steps);
  return static_cast<float>(options.learning_rate * (1 + std::cos(angle)) / 2);
}

void train(Context& context, const TrainOptions& options) {
  Backend& backend = context.connect(
      std::chrono::duration_cast<Duration>(std::chrono::duration<double>(options.timeout_seconds)));
  Dataset dataset = choose_dataset(context, options);
  require_same_work(context, options, dataset);
  Trainer trainer(backend, context.placement(), dataset, options.recipe);
  say(context,
      fmt::format("model: {}, {} parameters; {} rank{} on {} with {}",
                  describe_model(options, dataset.features), trainer.model().parameter_count(),
                  context.world_size(), context.world_size() == 1 ? "" : "s",
                  backend.device->name(), context.backend_name()));
  dataset = {};  // the device has its own copy

  const int per_epoch = trainer.steps_per_epoch();
  const std::int64_t total =
      options.steps > 0 ? options.steps : std::int64_t{options.epochs} * per_epoch;
  Progress progress(total, per_epoch);
  for (std::int64_t step = 1; step <= total; ++step) {
    trainer.compute_gradients();
    trainer.update(learning_rate_at(step - 1, total, options));
    if (step % steps_between_looks != 1 && step % per_epoch != 0 && step != total) continue;
    const float loss = trainer.loss();
    if (!std::isfinite(loss))
      throw Error(fmt::format("the loss is not finite at step {}; lower --lr", step));
    if (context.rank() == 0) progress.show(step, loss);
  }
  say(context, fmt::format("test accuracy {:.4f}", trainer.test_accuracy()));
  backend.communicator->barrier();
}

}  // namespace
}  // namespace ddprun::runtime

int main(int argc, char** argv) {
  using namespace ddprun::runtime;
  return run_worker([&](Context& context) {
    const TrainOptions options = parse_train_options(argc, argv);
    if (options.help.empty()) {
      train(context, options);
    } else {
      say(context, options.help);
    }
  });
}
