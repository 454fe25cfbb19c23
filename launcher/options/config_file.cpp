#include "launcher/options/config_file.hpp"

#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <set>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "launcher/options/host_list.hpp"
#include "launcher/options/user_file.hpp"
#include "launcher/options/values.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/deadline.hpp"
#include "rendezvous/protocol/framing.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

using Json = nlohmann::json;

Json parse_config(const std::string& text) {
  std::set<std::string> keys;
  const auto refuse_repeats = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > protocol::max_json_depth) throw UsageError("it is nested too deeply");
    if (depth == 1 && event == Json::parse_event_t::key && !keys.insert(parsed).second) {
      throw UsageError(fmt::format("{} is given twice", parsed.dump()));
    }
    return true;
  };
  try {
    return Json::parse(text, refuse_repeats, true, true);
  } catch (const Json::exception& error) {
    // "[json.exception.parse_error.101] parse error at line 3, column 1: ..."
    const std::string_view what = error.what();
    throw UsageError(std::string(what.substr(what.find(' ') + 1)));
  }
}

Setting text_at(const std::string& key, const Json& value) {
  if (!value.is_string())
    throw UsageError(fmt::format("\"{}\" must hold text, not {}", key, value.dump()));
  return {value.get<std::string>(), "\"" + key + "\""};
}

std::string path_from(const std::string& config_path, const std::string& path) {
  if (path.starts_with("~/")) return environment_variable("HOME").value_or("") + path.substr(1);
  return std::filesystem::path(config_path).parent_path() / path;
}

std::string user_directory(const char* variable, std::string_view otherwise) {
  const std::string chosen = environment_variable(variable).value_or("");
  return chosen.starts_with('/')
             ? chosen
             : fmt::format("{}/{}", environment_variable("HOME").value_or(""), otherwise);
}

void apply_entry(const std::string& key, const Json& value, const std::string& path,
                 SiteConfig& config) {
  if (key == "daemons") {
    std::vector<std::string> entries;
    for (const Json& entry : value) entries.push_back(text_at(key, entry).value);
    if (value.is_object()) text_at(key, value);
    config.daemons = read_daemons({join(entries, ","), "\"daemons\""});
  } else if (key == "key_file") {
    config.key_file.reset();
    if (!value.is_null())
      config.key_file = {path_from(path, text_at(key, value).value), "\"key_file\" in " + path};
  } else if (key == "rendezvous") {
    config.rendezvous.reset();
    if (!value.is_null()) config.rendezvous = read_endpoint(text_at(key, value), rendezvous_port);
  } else if (key != "version") {
    throw UsageError(fmt::format(
        R"("{}" is unknown; the keys are "daemons", "key_file" and "rendezvous")", key));
  } else if (value != 1) {
    throw UsageError(fmt::format("\"version\" is {}, but this ddprun reads 1", value.dump()));
  }
}

// Empty if there is none. A home may be on a server that is down.
std::string read_usual_config(const std::string& path) {
  const std::optional<std::string> bytes = net::within(timing::file_system, [path] {
    return access(path.c_str(), F_OK) == 0 ? read_user_file({path, "the config"}) : "";
  });
  if (!bytes) {
    std::fprintf(stderr, "ddprun: warning: %s did not answer within %s, so it is ignored\n",
                 printable(path).c_str(), duration_text(timing::file_system).c_str());
  }
  return bytes.value_or("");
}

}  // namespace

std::vector<net::Endpoint> read_daemons(const Setting& setting) {
  std::vector<net::Endpoint> daemons;
  std::set<std::string> seen;
  for (const std::string& entry : expand_host_list(setting.value)) {
    daemons.push_back(read_endpoint({entry, setting.source}, daemon_port));
    if (!seen.insert(daemons.back().text()).second) {
      throw UsageError(fmt::format("{} names {} twice", setting.source, daemons.back().text()));
    }
  }
  return daemons;
}

void apply_config_text(std::string_view bytes, const std::string& path, SiteConfig& config) {
  const std::string text = as_plain_lines(bytes, path);
  if (trim(text).empty()) return;
  try {
    const Json document = parse_config(text);
    if (!document.is_object())
      throw UsageError(R"(it must be an object, as in {"daemons": ["gpu01"]})");
    for (const auto& [key, value] : document.items()) apply_entry(key, value, path, config);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{}: {}", path, error.what()));
  }
}

SiteConfig load_config(const ClusterOptions& options) {
  SiteConfig config;
  if (options.config) {
    apply_config_text(read_user_file(options.config.setting()), *options.config, config);
  } else {
    for (const std::string& directory :
         {std::string("/etc"), user_directory("XDG_CONFIG_HOME", ".config")}) {
      const std::string path = directory + "/ddprun/config.json";
      apply_config_text(read_usual_config(path), path, config);
    }
  }
  if (options.key_file) config.key_file = options.key_file.setting();
  return config;
}

void meet_at_sites_server(JobSpec& spec, const SiteConfig& config) {
  if (!config.rendezvous || spec.master_address) return;
  const std::string server = config.rendezvous->text();
  spec.endpoint.set_default({server, "the config"});
  if (read_endpoint(spec.endpoint.setting(), rendezvous_port).text() != server) return;
  spec.endpoint.set({server, spec.endpoint.setting().source});
  const Setting conf = spec.rendezvous_conf.setting();
  spec.rendezvous_conf.set(spec.rendezvous_conf ? Setting{conf.value + ",is_host=0", conf.source}
                                                : Setting{"is_host=0", "the config"});
  if (config.key_file) spec.key_file.set(*config.key_file);
}

std::string home_secret_path() {
  return user_directory("XDG_STATE_HOME", ".local/state") + "/ddprun/secret";
}

std::string sync_directory() {
  return user_directory("XDG_DATA_HOME", ".local/share") + "/ddprun/sync";
}

std::string own_state_directory() {
  return user_directory("XDG_STATE_HOME", ".local/state") + "/ddprun/" + net::host_name();
}

}  // namespace ddprun
