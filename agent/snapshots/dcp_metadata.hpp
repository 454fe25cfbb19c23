#pragma once

#include <optional>
#include <string>
#include <vector>

#include "agent/snapshots/manifest.hpp"

namespace ddprun::snapshots {

// A piece's list of the items in its parts, as the ddprun package writes it.
struct PieceIndex {
  std::vector<PartName> parts;
  std::string json;
};

inline std::string file_name(const PartName& part) { return part.digest + ".distcp"; }

// The `.metadata` file with which torch.distributed.checkpoint opens these pieces, given in the
// order of their ranks. Where ranks have the same item, it names the first one's. Nothing if a
// shard is missing or an index is damaged.
std::optional<std::string> dcp_metadata(const std::vector<PieceIndex>& indexes);

}  // namespace ddprun::snapshots
