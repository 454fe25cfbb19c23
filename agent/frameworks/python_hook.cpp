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
  if (!worker.place.imports_file.empty())
    environment["DDPRUN_PRELOAD"] = worker.config.preload + " " + worker.place.imports_file;
}

}  // namespace ddprun
