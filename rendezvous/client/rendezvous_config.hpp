#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/net/address.hpp"

namespace ddprun {

// Where an agent meets the others, and whether it runs the server.
struct RendezvousConfig {
  enum class Hosting {
    alone,      // a one-node job: the server is embedded and listens nowhere
    always,     // node 0 under static flags
    appointed,  // node 0 of a job whose endpoint ddprun chose
    if_local,   // if this machine owns the endpoint's address
    elsewhere,
  };

  std::string job_id;
  net::Endpoint endpoint;
  Hosting hosting = Hosting::alone;
  bool loopback_only = true;
  bool fixed_master_port = false;  // MASTER_PORT is the endpoint's port
  std::string key;                 // empty: connections are plain

  bool survives_server = false;     // the job may restart, so another node can take the server over
  bool is_endpoint_lasting = true;  // the user chose it, and may start a replacement there
  // Set if a scheduler started the nodes. Asks it about the agent with that id, and may block.
  std::function<bool(const std::string& host, const std::string& id)> has_task_ended;

  // Also dialled, if the endpoint's host is an address or does not resolve.
  std::vector<std::string> other_addresses;
  // If the endpoint's port is taken the server moves to one of these, and agents search them all.
  std::vector<int> spare_ports;

  // The site gives a node's name to another, at a new address, only after it has ended that node.
  bool hands_names_on = false;

  // How nodes without a key show that they are the same user's.
  std::string home_secret;
  std::optional<std::string> munge_socket;  // set under Slurm
  int step_size = 0;                        // set if the job is exactly the nodes of a Slurm step

  std::string listen_address() const { return loopback_only ? "127.0.0.1" : ""; }
};

}  // namespace ddprun
