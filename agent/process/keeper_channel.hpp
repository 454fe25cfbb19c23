#pragma once

// The packets between an agent and its keeper. Both are the same binary, so they are plain structs.

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/base/time.hpp"
#include "rendezvous/base/unique_fd.hpp"

namespace ddprun {

struct KeeperPacket {
  enum class Kind {
    spawn,     // with the descriptors of a Command and of the three standard streams
    stand_by,  // with the descriptor of a Command
    dismiss,   // ends the standbys
    leftover,  // with the path of a file to remove in the next sweep
    clear,     // a sweep that spares the standbys and the keeper
    sweep,
    spawned,  // with a pidfd
    not_spawned,
    exited,
    signalled,      // the keeper received a signal, and ignored it
    standby_lost,   // with its error text, if it failed to get ready
    standby_unfit,  // with how it would differ from a freshly started worker
    survivor,
    swept,
  };

  Kind kind = Kind::spawn;
  int attempt = 0;  // counted on this node; the keeper repeats that of the last order
  int worker = 0;
  int pid = 0;
  int status = 0;  // a wait status, an errno or a signal
  TimePoint at;
  Duration linger{};
  std::array<char, 512> text{};

  KeeperPacket& saying(std::string_view words) {
    words.copy(text.data(), text.size() - 1);
    return *this;
  }
};

struct ReceivedPacket {
  KeeperPacket packet;
  std::vector<UniqueFd> fds;
};

enum class ChannelState { packet, empty, closed };

bool send_packet(int socket, KeeperPacket packet, const std::vector<int>& fds = {});

// Never blocks.
ChannelState receive_packet(int socket, ReceivedPacket& received);

struct Command {
  std::string path;
  std::vector<std::string> arguments;    // with argv[0]
  std::vector<std::string> environment;  // NAME=VALUE
  std::vector<int> cpus;                 // empty: all that ddprun has
};

// A command can be larger than a packet, so it travels in a memory file. Null on failure.
UniqueFd store_command(const Command& command);
Command load_command(int fd);

}  // namespace ddprun
