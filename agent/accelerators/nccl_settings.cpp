#include "agent/accelerators/nccl_settings.hpp"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "agent/accelerators/vendor.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

std::string account_home() {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> texts{};
  getpwuid_r(getuid(), &entry, texts.data(), texts.size(), &found);
  return found == nullptr ? "" : found->pw_dir;
}

// NCCL_CONF_FILE replaces the user's file, which NCCL looks for in the account's home or, in later
// releases, in $HOME.
std::vector<std::string> nccl_conf_files() {
  const std::string name = gpu_vendor().collectives_file();
  const std::string site_file = "/etc/" + name;
  const std::string named = environment_variable("NCCL_CONF_FILE").value_or("");
  if (!named.empty()) return {named, site_file};
  return {account_home() + "/." + name, environment_variable("HOME").value_or("") + "/." + name,
          site_file};
}

}  // namespace

NcclSetting find_nccl_setting(const char* name) {
  if (std::string value = environment_variable(name).value_or(""); !value.empty())
    return {std::move(value)};
  const std::string key = std::string(name) + "=";
  for (const std::string& file : nccl_conf_files()) {
    for (const std::string& line : split(proc::read_file(file), '\n')) {
      if (line.starts_with(key)) return {std::string(trim(line.substr(key.size()))), file};
    }
  }
  return {};
}

}  // namespace ddprun
