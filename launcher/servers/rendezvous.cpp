#include <cstdint>
#include <map>

#include <fmt/core.h>

#include "launcher/options/config_file.hpp"
#include "launcher/options/key_file.hpp"
#include "launcher/options/usage_error.hpp"
#include "launcher/servers/server_host.hpp"
#include "launcher/servers/servers.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/coordinator/admission.hpp"
#include "rendezvous/server/rendezvous_server.hpp"

namespace ddprun {

int rendezvous_command(const CommandLine& line) {
  const net::Endpoint address = line.listen
                                    ? read_listen_address(line.listen.setting(), rendezvous_port)
                                    : net::Endpoint{"127.0.0.1", rendezvous_port};
  if (!line.key_file && !address.is_loopback()) {
    throw UsageError("off loopback the server needs --key-file; make a key with ddprun keygen");
  }
  const std::string key = line.key_file ? read_key_file(line.key_file.setting()) : "";

  ServerHost host(line, address);
  std::map<std::string, std::uint64_t> events;
  const auto observe = [&](const std::string& job_id, std::string_view what) {
    ++events[fmt::format("{{event=\"{}\"}}", what)];
    host.log(fmt::format(
        "job {} {}", job_id,
        what == "forgotten" ? "is out of reach, and forgotten until it returns" : what));
  };
  const auto identify = [&](const net::Stream& link, const protocol::Join& join) -> UserCheck {
    if (!key.empty() || !link.kernel_tells_users()) return {};
    const std::optional<uid_t> user = link.local_peers_user();
    return user ? UserCheck{.user = user} : UserCheck{.refusal = different_user(join)};
  };
  RendezvousServer server(host.loop(), JobRegistry(observe), host.rejections(),
                          {identify, [&](const std::string& text) { host.log(text); }});
  host.run({.key = key,
            .entrance = [&](std::unique_ptr<net::Stream> stream,
                            std::string_view bytes) { server.serve(std::move(stream), bytes); },
            .status =
                [&] {
                  return "serving " + counted(static_cast<std::int64_t>(server.job_count()), "job");
                },
            .metrics =
                [&] {
                  return std::vector<Metric>{
                      {"ddprun_rendezvous_jobs",
                       "Jobs in the server's memory.",
                       {{"", server.job_count()}}},
                      {"ddprun_rendezvous_nodes", "Connected agents.", {{"", server.link_count()}}},
                      {"ddprun_rendezvous_job_events_total",
                       "What became of jobs.",
                       {events.begin(), events.end()}}};
                }});
  return 0;
}

}  // namespace ddprun
