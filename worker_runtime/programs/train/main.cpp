#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numbers>

#include <fmt/core.h>

#include "ddprun/state.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/verdict.hpp"
#include "worker_runtime/programs/train/consensus.hpp"
#include "worker_runtime/programs/train/options.hpp"
#include "worker_runtime/programs/train/saver.hpp"
#include "worker_runtime/training/progress.hpp"

namespace ddprun::runtime {
namespace {

constexpr const char* fashion_mnist = "/usr/share/datasets/fashion-mnist";
// Reading the loss makes the host wait for a GPU. Never reading it would let the queue of launches
// fill up behind a stuck collective, and block where no timeout can see it.
constexpr int steps_between_looks = 8;
constexpr std::int64_t steps_before_advice = 200;

void say(const Context& context, const std::string& line) {
  if (context.rank() != 0) return;
  // On a terminal it takes the place of the progress bar.
  fmt::print("{}{}\n", isatty(STDOUT_FILENO) != 0 ? "\r\x1b[K" : "", line);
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
      fmt::format("({}, {} epochs, {} steps, batch {}, {} lr {}, decay {}, clip {}, seed {}, {})",
                  describe_model(options, dataset.features), options.epochs, options.steps,
                  recipe.batch_size, options.schedule, options.learning_rate, recipe.weight_decay,
                  recipe.clip_norm, recipe.seed,
                  options.checkpoint_dir.empty()
                      ? "no checkpoints"
                      : fmt::format("checkpoints every {}", options.checkpoint_every)),
      "give train the same arguments on every node");
}

float learning_rate_at(std::int64_t steps_done, std::int64_t total_steps,
                       const TrainOptions& options) {
  if (options.schedule == "constant") return options.learning_rate;
  const double angle =
      std::numbers::pi * static_cast<double>(steps_done) / static_cast<double>(total_steps);
  return static_cast<float>(options.learning_rate * (1 + std::cos(angle)) / 2);
}

// Ranks that share one machine's CPUs wait for their turn, and have no link to improve.
bool has_links(const Context& context) {
  const std::string master = environment_variable("MASTER_ADDR").value_or("localhost");
  return context.has_gpu() ||
         (master != "localhost" && master != "::1" && !master.starts_with("127."));
}

void advise_on_network(const Context& context, const TrainOptions& options, double waiting_share) {
  if (waiting_share < 0.5 || !has_links(context)) return;
  const GradientOptions& gradients = options.recipe.gradients;
  say(context,
      fmt::format("advice: waiting for the network or for other ranks takes {:.0f}% of each step; "
                  "try --accumulate {}{}, and measure the links with ddprun check",
                  100 * waiting_share, 4 * gradients.accumulation,
                  gradients.compress_to_bfloat16 ? "" : " or --compress"));
}

// Returns the signal that cut it short, or zero.
int take_steps(Context& context, const TrainOptions& options, Trainer& trainer, Saver* saver,
               const std::function<void()>& end_step) {
  const int per_epoch = trainer.steps_per_epoch();
  const std::int64_t total =
      options.steps > 0 ? options.steps : std::int64_t{options.epochs} * per_epoch;
  const std::int64_t save_every =
      options.checkpoint_every > 0 ? options.checkpoint_every : per_epoch;
  const std::int64_t first = trainer.steps_taken() + 1;
  const std::int64_t advice_step = std::min(first + steps_before_advice, total);
  Progress progress(total, per_epoch);
  Consensus consensus(context);
  std::int64_t examples = 0;
  for (std::int64_t step = first; step <= total; ++step) {
    examples += trainer.next_example_count();
    trainer.compute_gradients();
    trainer.update(learning_rate_at(step - 1, total, options));
    end_step();
    const bool is_due = saver != nullptr && (step % save_every == 0 || step == total);
    if ((step - first) % steps_between_looks != 0 && step % per_epoch != 0 && step != total &&
        !is_due)
      continue;

    const Consensus::Agreed agreed = consensus.reach(trainer.own_loss());
    if (!std::isfinite(agreed.loss))
      throw Error(fmt::format("the loss is not finite at step {}; lower --lr", step));
    if (context.rank() == 0) progress.show(step, agreed.loss);
    if (step == total) {
      say(context, fmt::format("speed: {:.0f} samples/s; {:.0f}% of each step waits for {}",
                               static_cast<double>(examples) / consensus.seconds(),
                               100 * agreed.waiting_share,
                               has_links(context) ? "the network" : "other ranks"));
    }
    if (step == advice_step && step - first >= steps_between_looks)
      advise_on_network(context, options, agreed.waiting_share);
    if (saver == nullptr || (!is_due && !agreed.wants_checkpoint)) continue;
    const std::string file = consensus.excusing([saver] { return saver->save(); });
    if (agreed.wants_checkpoint || step == total) say(context, "saved " + file);
    if (agreed.stop_signal != 0 && step != total) return agreed.stop_signal;
  }
  return 0;
}

int train(Context& context, const TrainOptions& options) {
  context.connect(
      std::chrono::duration_cast<Duration>(std::chrono::duration<double>(options.timeout_seconds)));
  Dataset dataset = choose_dataset(context, options);
  require_same_work(context, options, dataset);
  Trainer trainer(context, dataset, options.recipe);
  const std::string model = describe_model(options, dataset.features);
  say(context, fmt::format("model: {}, {} parameters; {} rank{} on {} with {}", model,
                           trainer.model().parameters().size(), context.world_size(),
                           context.world_size() == 1 ? "" : "s", context.device().name(),
                           context.has_gpu() ? "NCCL" : "Gloo"));

  const Metadata identity{{"model", model},
                          {"data", dataset.fingerprint()},
                          {"seed", std::to_string(options.recipe.seed)},
                          {"examples_per_step", std::to_string(trainer.examples_per_step())}};
  std::optional<Saver> saver;
  std::optional<State> state;
  if (options.checkpoint_dir.empty()) {
    std::vector<std::string> traits;
    for (const auto& [what, value] : identity) traits.push_back(fmt::format("{} {}", what, value));
    trainer.resume_at(state.emplace(context, trainer.arrays(), join(traits, ", ")).step());
  } else {
    saver.emplace(context, trainer, options, identity);
    for (const std::string& line : saver->resume()) say(context, line);
    Consensus::catch_signals();
  }
  dataset = {};  // the device has its own copy

  const int signal = take_steps(context, options, trainer, saver ? &*saver : nullptr, [&state] {
    if (state) state->commit();
  });
  if (state) state->finish();
  if (signal == 0) say(context, fmt::format("test accuracy {:.4f}", trainer.test_accuracy()));
  context.communicator().barrier().wait();
  return signal == 0 ? 0 : exit_code::signal_base + signal;
}

}  // namespace
}  // namespace ddprun::runtime

int main(int argc, char** argv) {
  using namespace ddprun::runtime;
  int code = 0;
  ddprun::run_worker([&](ddprun::Context& context) {
    const TrainOptions options = parse_train_options(argc, argv);
    if (options.help.empty()) {
      code = train(context, options);
    } else {
      say(context, options.help);
    }
  });
  return code;
}
