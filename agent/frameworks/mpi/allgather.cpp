#include "agent/frameworks/mpi/allgather.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/base/text.hpp"

namespace ddprun::mpi {
namespace {

// Each chunk begins with one of these.
constexpr char more_follows = '+';
constexpr char last_chunk = '.';
constexpr std::size_t chunk_bytes = protocol::max_posting_hex_bytes / 2 - 1;

}  // namespace

Allgather::Allgather(std::string name, const std::vector<int>& bounds, int own_first_rank)
    : name_(std::move(name)), own_(own_first_rank) {
  for (std::size_t node = 0; node + 1 < bounds.size(); ++node) {
    if (bounds[node] < bounds[node + 1]) first_ranks_.push_back(bounds[node]);
  }
}

std::string Allgather::key(int chunk) const {
  return fmt::format("{}/{}/{}", name_, round_, chunk);
}

void Allgather::post(const std::string& bytes, Step& step) const {
  for (std::size_t at = 0; at <= bytes.size(); at += chunk_bytes) {
    const char mark = at + chunk_bytes <= bytes.size() ? more_follows : last_chunk;
    step.postings.push_back({own_, key(static_cast<int>(at / chunk_bytes)),
                             to_hex(mark + bytes.substr(at, chunk_bytes))});
  }
}

Allgather::Step Allgather::begin(std::string bytes) {
  ++round_;
  Step step;
  if (own_ == 0) {
    gathered_ = std::move(bytes);
  } else {
    post(bytes, step);
  }
  for (const int rank : first_ranks_) {
    if ((rank == 0) == (own_ == 0)) continue;
    awaited_[rank] = {};
    step.lookups.push_back({rank, key(0)});
  }
  conclude_if_whole(step);
  return step;
}

Allgather::Step Allgather::take(const protocol::Posting& posting) {
  const auto found = awaited_.find(posting.rank);
  if (found == awaited_.end() || posting.key != key(found->second.chunks)) return {};
  const std::string chunk = from_hex(posting.value.value_or("")).value_or("");
  if (chunk.empty()) return {.exited_rank = posting.rank};
  Part& part = found->second;
  part.bytes += chunk.substr(1);
  if (chunk.front() == more_follows) return {.lookups = {{posting.rank, key(++part.chunks)}}};
  gathered_ += part.bytes;
  awaited_.erase(found);
  Step step;
  conclude_if_whole(step);
  return step;
}

void Allgather::conclude_if_whole(Step& step) {
  if (!awaited_.empty()) return;
  if (own_ == 0 && first_ranks_.size() > 1) post(gathered_, step);
  step.result = std::exchange(gathered_, {});
}

}  // namespace ddprun::mpi
