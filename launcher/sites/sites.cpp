#include "launcher/sites/sites.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "agent/process/resources.hpp"
#include "agent/process/tool.hpp"
#include "launcher/options/user_file.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// A site's variables are inherited by whatever runs inside it, so the inner ones come first.
constexpr std::array site_finders{find_flux,     find_pbs,       find_grid_engine,
                                  find_skypilot, find_sagemaker, find_kubernetes};

std::optional<std::string> file_if_present(const Setting& path) {
  if (access(path.value.c_str(), F_OK) != 0) return std::nullopt;
  return read_user_file(path);
}

std::vector<std::string> names_in_folder(const std::string& path) {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(path, ignored))
    names.push_back(entry.path().filename());
  return names;
}

std::optional<std::string> ask_tool(const std::vector<std::string>& words) {
  return run_tool(words, Clock::now() + 30s);
}

// Schedulers count either cores or their threads.
int own_cores() {
  int has_smt = 0;
  std::ifstream("/sys/devices/system/cpu/smt/active") >> has_smt;
  return std::max(1, static_cast<int>(allowed_cpus().size()) / (has_smt == 1 ? 2 : 1));
}

}  // namespace

std::optional<Site> find_site(const Surroundings& here) {
  // A worker inherits the variables of a place that its own agent has taken. Flux hides
  // Slurm's variables from what it runs, so where they show, Slurm is the innermost.
  if (here.has("DDPRUN_ATTEMPT") || here.has("SLURM_JOB_ID")) return std::nullopt;
  for (const auto find : site_finders) {
    if (std::optional<Site> site = find(here)) return site;
  }
  return std::nullopt;
}

Surroundings own_surroundings() {
  return {environment_variable, file_if_present,          names_in_folder, ask_tool,
          net::host_name(),     std::to_string(getuid()), own_cores()};
}

}  // namespace ddprun
