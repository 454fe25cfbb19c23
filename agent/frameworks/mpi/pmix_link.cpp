#include "agent/frameworks/mpi/pmix_link.hpp"

#include <poll.h>
#include <sys/wait.h>

#include <csignal>
#include <utility>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "agent/process/spawn.hpp"
#include "agent/process/tool.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::mpi {
namespace {

// The rank's own libpmix is sure to suit it, and may need the variables that its wrapper has set.
Command pmix_server_command(PmixServerOptions options, const std::vector<int>& suspects) {
  std::vector<std::string> variables = environment_entries();
  for (const int pid : suspects) {
    const std::string maps = proc::read_file(fmt::format("/proc/{}/maps", pid));
    const std::size_t name = maps.find("/libpmix.so");
    if (name == std::string::npos) continue;
    const std::size_t path = maps.find('/', maps.rfind('\n', name) + 1);
    options.library = maps.substr(path, maps.find('\n', name) - path);
    variables = split(proc::read_file(fmt::format("/proc/{}/environ", pid)), '\0');
    break;
  }
  std::erase_if(variables, [](const std::string& entry) {
    return entry.empty() || (entry.starts_with("PMIX_") && !entry.starts_with("PMIX_INSTALL_"));
  });
  variables.insert(variables.end(), {"PMIX_MCA_gds=hash", "PMIX_MCA_psec=native"});
  return {"/proc/self/exe", options.words(), variables};
}

}  // namespace

PmixLink::PmixLink(net::EventLoop& loop, PmixServerOptions options,
                   const std::vector<int>& suspects, Handlers handlers)
    : loop_(loop),
      handlers_(std::move(handlers)),
      first_rank_(options.bounds.at(options.node_rank)) {
  auto [near, far] = open_socket_pair(SOCK_STREAM);
  const UniqueFd nowhere = open_nowhere();
  // It outlives a killed agent by as long as it takes to remove the ranks' shared memory.
  const Spawned spawned =
      near ? spawn(pmix_server_command(std::move(options), suspects),
                   {far.get(), nowhere.get(), nowhere.get()}, {.parent_death_signal = 0})
           : Spawned{.error = errno};
  if (spawned.error != 0) {
    fail(error_text(spawned.error));
    return;
  }
  server_ = ProcessHandle::open(spawned.pid);
  control_ = net::Stream::adopt(loop, std::move(near));
  control_->read({.on_data =
                      [this](std::string_view bytes) {
                        for (const std::string& line : take_lines(unread_, bytes)) on_line(line);
                      },
                  .on_closed = [this](auto&) { fail("ddprun's PMIx server has died"); }});
}

PmixLink::~PmixLink() {
  tunnels_.clear();
  control_.reset();
  if (server_.pid() == 0) return;
  pollfd ended{.fd = server_.fd(), .events = POLLIN};
  poll(&ended, 1, 200);
  server_.send(SIGKILL);
  waitpid(server_.pid(), nullptr, 0);
}

void PmixLink::fail(const std::string& why) {
  if (std::exchange(has_failed_, true)) return;
  handlers_.on_event({RankEvent::Kind::unserved, first_rank_, 0, "PMIx (" + why + ")"});
}

void PmixLink::on_line(const std::string& line) {
  using Kind = RankEvent::Kind;
  const std::vector<std::string> words = split(line, ' ');
  if (words.size() != 4) return;
  const std::string& word = words[0];
  const int number = parse_number<int>(words[1]).value_or(0);
  std::string bytes = from_hex(words[2]).value_or("");
  for (const auto& [name, kind] : {std::pair("joined", Kind::joined),
                                   {"finalized", Kind::finalized},
                                   {"complained", Kind::complained},
                                   {"aborted", Kind::aborted},
                                   {"unserved", Kind::unserved}}) {
    if (word == name)
      handlers_.on_event({kind, number, parse_number<int>(words[3]).value_or(1), bytes});
  }
  if (word == "failed") fail(bytes);
  if (word == "has") handlers_.on_addresses(number, bytes);
  if (word == "get") handlers_.on_get(number);
  if (word == "fence") handlers_.on_fence(std::move(bytes));
  if (word != "ready") return;
  port_ = number;
  for (Tunnel& tunnel : tunnels_) connect(tunnel);
}

void PmixLink::pass_on(std::unique_ptr<net::Stream> rank, std::string_view received) {
  Tunnel& tunnel = tunnels_.emplace_back(Tunnel{std::move(rank), std::string(received)});
  tunnel.rank->read({.on_data =
                         [&tunnel](std::string_view bytes) {
                           if (tunnel.server) {
                             tunnel.server->write(bytes);
                           } else {
                             tunnel.unsent += bytes;
                           }
                         },
                     .on_closed = [&tunnel](auto&) { tunnel = {}; }});
  if (port_ != 0) connect(tunnel);
}

void PmixLink::connect(Tunnel& tunnel) {
  if (!tunnel.rank) return;
  const auto on_dialed = [this, &tunnel](std::unique_ptr<net::Stream> server,
                                         const std::string& error) {
    if (!server) {
      fail(error);
      return;
    }
    tunnel.server = std::move(server);
    tunnel.server->write(std::exchange(tunnel.unsent, {}));
    tunnel.server->read(
        {.on_data = [&tunnel](std::string_view bytes) { tunnel.rank->write(bytes); },
         .on_closed = [&tunnel](auto&) { tunnel = {}; }});
  };
  tunnel.dial = std::make_unique<net::Dial>(loop_, std::vector<std::string>{"127.0.0.1"}, port_,
                                            60s, on_dialed);
}

void PmixLink::end_fence(const std::string& bytes) {
  control_->write(fmt::format("fence 0 {}\n", to_hex(bytes)));
}

void PmixLink::give_addresses(int rank, const std::string& hex) {
  control_->write(fmt::format("has {} {}\n", rank, hex));
}

void PmixLink::catch_up() {
  if (control_) control_->read_now();
}

}  // namespace ddprun::mpi
