#pragma once

// What is said about snapshots: between a rank and its agent, and between agents.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "agent/snapshots/manifest.hpp"
#include "rendezvous/base/time.hpp"
#include "rendezvous/net/address.hpp"

namespace ddprun::snapshots {

inline constexpr std::size_t most_message_bytes = std::size_t{16} << 20;

// A rank asks, and the agent answers. Descriptors come with the answer's first byte.
namespace with_rank {

struct Hello {  // answered by Start, with the rank's Page
  int rank = 0;
  Origin origin;
};
struct Start {
  std::optional<std::int64_t> step;  // of the snapshot to resume from
  int world_size = 0;                // likewise
  bool defers_sigterm = false;       // the scheduler signals workers directly
  std::string refusal;
};
struct Read {  // answered by Buffers, which stay valid until the next request
  int rank = 0;
};
struct Reserve {  // answered by Buffers, or by none if this step is to be left out
  std::int64_t step = 0;
  std::vector<std::uint64_t> sizes;
  std::vector<std::int64_t> counts;  // as in Counted
  bool is_last = false;              // training is over
};
struct Buffers {
  std::vector<std::uint64_t> sizes;
};
struct Commit {
  std::int64_t interval = 1;  // the steps between snapshots that this rank can afford
  bool has_index = false;
};
struct Decline {  // the reserved snapshot is not worth keeping
  std::string why;
};
struct Refuse {  // the snapshot does not fit the program, which ends the job
  std::string why;
};
struct Finish {};  // no commit will follow; answered by no Buffers, once the last one is stored
struct Leave {};   // likewise, with no answer

using Message =
    std::variant<Hello, Start, Read, Reserve, Buffers, Commit, Decline, Refuse, Finish, Leave>;

}  // namespace with_rank

// Where node 0 leads the attempt's snapshots. It travels through the rendezvous server.
struct Invitation {
  net::Endpoint endpoint;
  std::string secret;
};

// The first message on every connection between agents.
struct Greeting {
  std::string secret;
  bool is_for_leader = false;  // otherwise an Offer follows
};

// One transfer of pieces. The wanted parts' bytes follow Want, in its order and unframed.
struct Offer {
  std::vector<Manifest> pieces;
};
struct Want {
  std::vector<std::string> digests;
};
struct Receipt {
  std::string problem;
};

// To the leader.
struct Visit {  // how long ago the job took that snapshot, or last resumed from it
  Id id;
  Duration age{};
};
struct Inventory {
  int node_rank = 0;
  int first_rank = 0;
  int workers = 0;
  std::string host;
  net::Endpoint endpoint;
  std::vector<Holding> holdings;
  std::string disk_problem;
  std::optional<std::int64_t> distrusted;  // the step that led to the same failure twice
  std::int64_t interval = 1;               // of the last attempt
  std::int64_t reached = 0;                // likewise
  std::vector<Visit> visits;
};
struct Counted {  // a rank begins a snapshot
  int rank = 0;
  std::int64_t step = 0;
  // Of other things that it has done so far, such as optimiser steps and collectives.
  std::vector<std::int64_t> counts;
  bool is_last = false;
};
struct Need {  // a piece of the resumed snapshot; answered by Arrived
  int rank = 0;
};
struct Sent {
  Id id;
  int rank = 0;
  int to = 0;
  std::string problem;
};
struct Holds {  // this node's pieces are committed and copied
  std::int64_t step = 0;
  std::int64_t interval = 1;
};
struct Saved {
  Id id;
  bool has_failed = false;
};
struct Reached {  // for a stop: no rank here has passed this step, or will for now
  std::int64_t step = 0;
};

// From the leader.
struct SendPiece {  // answered by Sent; to the node itself, it means loading from disk
  Id id;
  int rank = 0;
  int to = 0;
  net::Endpoint endpoint;
};
struct Arrived {
  int rank = 0;
};
struct Begin {
  enum class Source { memory, copy, disk };  // as in job_event::Resumed
  Id generation;                             // its step is the one resumed from
  std::optional<Id> resumed;
  int world_size = 0;                  // of that snapshot
  Source source = Source::memory;      // the furthest that any piece came from
  std::optional<net::Endpoint> buddy;  // keeps this node's copies
  std::int64_t interval = 1;
  bool gave_way = false;   // a later snapshot led to the same failure twice
  bool lost_some = false;  // there were snapshots, but none is whole
  std::string damage;      // why a later snapshot could not be read
  std::string refusal;
  std::int64_t reached = 0;     // by the last attempt
  std::optional<Duration> age;  // as in Visit
};
struct Unequal {  // ranks commit unequally, so no further snapshot is of one step
  std::string how;
};
struct Safe {  // every node holds this step
  std::int64_t step = 0;
  std::int64_t interval = 1;
  bool goes_to_disk = false;
};
struct Sealed {
  Id id;
};
struct StopAt {
  std::int64_t step = 0;
};

// In both directions.
struct Floor {  // no earlier step can become whole any more
  std::int64_t step = 0;
};
struct Disband {};  // there will be no further snapshot in this attempt

using Message = std::variant<Invitation, Greeting, Offer, Want, Receipt, Inventory, Need, Sent,
                             Holds, Saved, Reached, SendPiece, Arrived, Begin, Safe, Sealed, StopAt,
                             Disband, Floor, Counted, Unequal>;

// Payloads of frames. Decoding throws protocol::ProtocolError.
std::string encode(const Message& message);
std::string encode(const with_rank::Message& message);
Message decode(std::string_view payload);
with_rank::Message decode_from_rank(std::string_view payload);

}  // namespace ddprun::snapshots
