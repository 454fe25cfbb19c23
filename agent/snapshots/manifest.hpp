#pragma once

// A snapshot is one piece from each rank. A piece is a few parts, which are opaque bytes named by
// their digest, so that what several ranks have alike is kept and sent once.

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "rendezvous/base/rank_set.hpp"

namespace ddprun::snapshots {

inline constexpr std::size_t most_parts = 8;
inline constexpr std::size_t tag_bytes = 4;

// Each attempt starts a generation above all that it can see. Pieces of two attempts thus never
// mix, and what a cut-off node still writes never outranks the job's own snapshots.
struct Id {
  int generation = 0;
  std::int64_t step = 0;
  std::string tag;  // random, for generations that did not see each other

  auto operator<=>(const Id&) const = default;
};

// The snapshot that ranks take when training is over. It stands apart from the others, of which
// one may have the same step, and outranks that one.
inline Id as_last(Id id) {
  id.tag.replace(0, 1, "f");
  return id;
}

struct PartName {
  std::string digest;
  std::uint64_t size = 0;
};

struct Origin {
  std::string program;
  std::vector<std::string> arguments;
};

// Describes one piece. On disk its members are the fields of snapshot format 1.
struct Manifest {
  int format = 1;
  Id id;
  int rank = 0;
  int world_size = 1;
  Origin origin;
  std::vector<PartName> parts;
  bool has_index = false;  // the last part lists PyTorch's items in the others
};

// The pieces of one snapshot that a node has in one place.
struct Holding {
  Id id;
  int world_size = 1;
  RankSet ranks;
  bool is_on_disk = false;
  bool is_sealed = false;  // every rank's piece was once on some disk
};

std::string manifest_text(const Manifest& manifest);
// Throws protocol::ProtocolError.
Manifest parse_manifest(std::string_view text);

}  // namespace ddprun::snapshots
