#pragma once

// Each function throws a UsageError that names the file, and the key or line.

#include <optional>
#include <string>
#include <vector>

#include "launcher/options/job_spec.hpp"
#include "rendezvous/net/address.hpp"

namespace ddprun {

inline constexpr int daemon_port = 29600;
inline constexpr int rendezvous_port = 29400;

struct SiteConfig {
  std::vector<net::Endpoint> daemons;
  std::optional<Setting> key_file;
  std::optional<net::Endpoint> rendezvous;
};

// HOST[:PORT] between commas, with ranges.
std::vector<net::Endpoint> read_daemons(const Setting& setting);

// What the file names replaces what `config` had.
void apply_config_text(std::string_view bytes, const std::string& path, SiteConfig& config);

// From --config; else /etc/ddprun/config.json and then the user's. --key-file replaces its key.
SiteConfig load_config(const ClusterOptions& options);

// Makes the config's standalone server the endpoint, unless one is named, and its key the job's.
void meet_at_sites_server(JobSpec& spec, const SiteConfig& config);

// The user's state directory. Its name includes the host, because homes may be shared.
std::string own_state_directory();
std::string home_secret_path();
// Where --sync puts the folders of jobs.
std::string sync_directory();

}  // namespace ddprun
