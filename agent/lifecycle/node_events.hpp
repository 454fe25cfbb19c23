#pragma once

// What one node has to tell its user, as facts. launcher/render/node_event_text.cpp has the words.

#include <optional>
#include <string>
#include <variant>

#include "rendezvous/base/time.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

namespace node_event {

// The node waits to join, for the reason that the server gave or because it cannot reach the
// server.
struct Waiting {
  std::string status;
  std::optional<Duration> waited;  // once the wait is long
  Duration limit{};
};

struct ServerSilent {
  Duration silence{};
  Duration limit{};
};

// A standalone server, without which a running job goes on.
struct ServerAway {};

struct ServerAnswersAgain {};

// The node has ended its workers, and hopes to rejoin.
struct AwaitingServer {
  Cause cause;
  Duration limit{};
};

struct JudgedAlone {};

struct LeftBehind {};

struct SpareStopped {};

struct AwaitingWorkers {
  Duration grace{};
  std::optional<Cause> stop;
  bool was_interrupted = false;
};

struct GraceOver {
  Duration grace{};
  bool after_failure = false;
};

struct GraceExtended {};

struct KeeperSilent {};

struct Unkillable {
  std::string process;
};

}  // namespace node_event

using NodeEvent =
    std::variant<node_event::Waiting, node_event::ServerSilent, node_event::ServerAway,
                 node_event::ServerAnswersAgain, node_event::AwaitingServer,
                 node_event::JudgedAlone, node_event::LeftBehind, node_event::SpareStopped,
                 node_event::AwaitingWorkers, node_event::GraceOver, node_event::GraceExtended,
                 node_event::KeeperSilent, node_event::Unkillable>;

}  // namespace ddprun
