#include "launcher/sites/site.hpp"

#include <algorithm>
#include <cctype>
#include <set>

#include <fmt/core.h>

#include "launcher/options/host_list.hpp"
#include "launcher/options/user_file.hpp"
#include "launcher/options/values.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun {
namespace {

// It becomes an argument of the scheduler's tool, which must not take it for an option.
bool is_plain_host_name(const std::string& name) {
  constexpr std::size_t longest = 255;
  const auto fits = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_';
  };
  return name.size() <= longest && !name.starts_with('-') && std::ranges::all_of(name, fits);
}

std::string missing_file_text(const Setting& path) {
  return fmt::format(
      "{} names '{}', which is not there; in a container, mount it, run ddprun outside, or give "
      "--standalone for this node alone",
      path.source, path.value);
}

}  // namespace

std::optional<Setting> Surroundings::setting(const char* name) const {
  const std::string value = variable(name).value_or("");
  if (value.empty()) return std::nullopt;
  return Setting{value, name};
}

Setting Surroundings::need(const char* name, const Setting& because) const {
  if (const std::optional<Setting> found = setting(name)) return *found;
  throw UsageError(
      fmt::format("{} is set, but {} is not; pass it on to ddprun too, or use --standalone for "
                  "this node alone",
                  because.source, name));
}

bool Surroundings::is_under_mpirun() const {
  return has("PMI_RANK") || has("PMIX_RANK") || has("OMPI_COMM_WORLD_RANK") || has("PALS_RANKID");
}

std::vector<ListedHost> read_listed_hosts(const Surroundings& here, const Setting& path) {
  const std::optional<std::string> bytes = here.file(path);
  if (!bytes) throw UsageError(missing_file_text(path));
  std::vector<ListedHost> hosts;
  std::set<std::string> seen;
  int number = 0;
  int entry = 0;
  for (const std::string& line : split(as_plain_lines(*bytes, path.value), '\n')) {
    ++number;
    const std::string_view words = trim(line);
    if (words.empty()) continue;
    const std::string name(words.substr(0, words.find_first_of(" \t")));
    if (!is_plain_host_name(name))
      reject({printable(name, 60), fmt::format("line {} of {}", number, path.value)},
             "a host's name");
    if (seen.insert(name).second) hosts.push_back({name, entry});
    check_host_count(hosts.size());
    ++entry;
  }
  if (hosts.empty())
    throw UsageError(fmt::format("{} names '{}', which lists no host", path.source, path.value));
  return hosts;
}

Allocation without_host_file(const Surroundings& here, const Setting& path,
                             const std::optional<Setting>& hosts) {
  const int count = hosts ? parse_number<int>(hosts->value).value_or(0) : 0;
  if (count > 1) throw UsageError(missing_file_text(path));
  Allocation alone{.nodes = {{here.host}}, .source = path.source};
  alone.why_alone = missing_file_text(path);
  if (count < 1) {
    alone.warning = fmt::format(
        "warning: {} names '{}', which is not there, so the job has only this node; give "
        "--standalone if that is meant",
        path.source, path.value);
  }
  return alone;
}

}  // namespace ddprun
