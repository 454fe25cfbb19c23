// usage: dump_gradients DATA_DIR OUT_DIR BATCH_SIZE
// Takes one step of a small model, and writes each rank's arrays as raw float32.

#include <fstream>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "worker_runtime/context/context.hpp"
#include "worker_runtime/training/trainer.hpp"

int main(int argc, char** argv) {
  using namespace ddprun;
  const std::vector<std::string> arguments(argv, argv + argc);
  return runtime::run_worker([&](runtime::Context& context) {
    const runtime::TrainingRecipe recipe{.hidden = {12, 9},
                                         .batch_size = std::stoi(arguments.at(3))};
    runtime::Trainer trainer(context.connect(60s), context.placement(),
                             runtime::load_dataset(arguments.at(1), recipe.classes), recipe);
    const auto dump = [&](const char* name, const runtime::DeviceArray<float>& array) {
      const std::vector<float> values = array.download(0, array.size());
      std::ofstream(fmt::format("{}/{}.{}", arguments.at(2), name, context.rank()),
                    std::ios::binary)
          .write(reinterpret_cast<const char*>(values.data()),
                 static_cast<std::streamsize>(values.size() * sizeof(float)));
    };
    dump("before", trainer.model().parameters());
    trainer.compute_gradients();
    dump("gradients", trainer.model().gradients());
    trainer.update(0.01F);
    dump("after", trainer.model().parameters());
    context.connect(60s).communicator->barrier();
  });
}
