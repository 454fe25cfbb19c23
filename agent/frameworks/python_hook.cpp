#include "agent/frameworks/framework.hpp"

namespace ddprun {

// Has Python load the sitecustomize.py in the folder `python`, which takes these out again.
void add_python_hook(const WorkerContext& worker, Environment& environment) {
  const std::string& directory = worker.config.python_hook_directory;
  if (directory.empty()) return;
  std::string& path = environment["PYTHONPATH"];
  path = path.empty() ? directory : directory + ":" + path;
  environment["DDPRUN_CRASH_FILE"] = worker.place.crash_file;
  if (worker.config.post_mortem) environment["DDPRUN_POST_MORTEM"] = "1";
  if (!worker.config.checkpoint_dir.empty()) environment["DDPRUN_SAVES_TRAINERS"] = "1";
  if (worker.place.imports_file.empty()) return;
  // The mark has a spare's standby first look whether the script would use the modules.
  const bool is_guess = worker.config.chose_preload && worker.node.run.empty();
  environment["DDPRUN_PRELOAD"] =
      (is_guess ? "?" : "") + worker.config.preload + " " + worker.place.imports_file;
}

}  // namespace ddprun
