#include "agent/snapshots/piece_store.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <set>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/base/ensure.hpp"

namespace ddprun::snapshots {

std::string digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::vector<BufferPointer> PieceStore::allocate(const std::vector<std::uint64_t>& sizes,
                                                std::optional<int> rank, std::string& problem) {
  std::vector<BufferPointer> buffers = pool_.take(sizes, rank, problem);
  if (problem.empty()) return buffers;
  problem.clear();
  drop_if([this](const Id& id) { return id < newest_whole_; });
  return pool_.take(sizes, rank, problem);
}

PieceStore::Gap PieceStore::gap_for(const std::vector<Manifest>& manifests) {
  Gap gap;
  std::set<std::string> seen;
  std::vector<std::uint64_t> sizes;
  for (const Manifest& manifest : manifests) {
    for (const PartName& name : manifest.parts) {
      if (!seen.insert(name.digest).second) continue;
      if (PartPointer part = parts_[name.digest].lock()) {
        gap.present.push_back(std::move(part));
      } else {
        gap.missing.push_back({name});
        sizes.push_back(name.size);
      }
    }
  }
  std::vector<BufferPointer> buffers = allocate(sizes, std::nullopt, gap.problem);
  gap.missing.resize(buffers.size());
  for (std::size_t index = 0; index < buffers.size(); ++index)
    gap.missing[index].buffer = std::move(buffers[index]);
  return gap;
}

void PieceStore::fill(Gap gap, const std::vector<Manifest>& manifests,
                      const std::function<bool(int rank)>& is_own) {
  for (Part& part : gap.missing) {
    std::weak_ptr<const Part>& known = parts_[part.name.digest];
    PartPointer& kept = gap.present.emplace_back(known.lock());
    if (!kept) known = kept = std::make_shared<const Part>(std::move(part));
  }
  for (const Manifest& manifest : manifests) {
    if (is_closed(manifest.id)) continue;
    Piece piece{.manifest = manifest, .is_copy = !is_own(manifest.rank)};
    for (const PartName& name : manifest.parts) {
      piece.parts.push_back(parts_[name.digest].lock());
      ensure(piece.parts.back() != nullptr, "a piece is added once its parts are here");
    }
    snapshots_[manifest.id][manifest.rank] = std::move(piece);
  }
}

const Piece* PieceStore::find(const Id& id, int rank) const {
  const auto snapshot = snapshots_.find(id);
  if (snapshot == snapshots_.end()) return nullptr;
  const auto piece = snapshot->second.find(rank);
  return piece == snapshot->second.end() ? nullptr : &piece->second;
}

std::vector<Piece> PieceStore::pieces_of(const Id& id) const {
  std::vector<Piece> pieces;
  if (const auto snapshot = snapshots_.find(id); snapshot != snapshots_.end()) {
    for (const auto& [rank, piece] : snapshot->second) pieces.push_back(piece);
  }
  return pieces;
}

std::vector<Holding> PieceStore::holdings() const {
  std::vector<Holding> all;
  for (const auto& [id, pieces] : snapshots_) {
    std::vector<int> ranks;
    for (const auto& [rank, piece] : pieces) ranks.push_back(rank);
    if (!ranks.empty())
      all.push_back({id, pieces.begin()->second.manifest.world_size, RankSet::of(ranks)});
  }
  return all;
}

void PieceStore::drop_if(const std::function<bool(const Id&)>& is_unwanted) {
  std::erase_if(snapshots_, [&](const auto& each) { return is_unwanted(each.first); });
  std::erase_if(parts_, [](const auto& each) { return each.second.expired(); });
}

void PieceStore::close_after(const Id& id) {
  closed_after_ = id;
  drop_if([this](const Id& each) { return is_closed(each); });
}

void PieceStore::drop(const Id& id, int rank) {
  if (const auto snapshot = snapshots_.find(id); snapshot != snapshots_.end())
    snapshot->second.erase(rank);
}

}  // namespace ddprun::snapshots
