#include "agent/snapshots/checkpoint_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ranges>
#include <system_error>
#include <thread>

#include <fmt/core.h>

#include "agent/process/proc_fs.hpp"
#include "agent/snapshots/dcp_metadata.hpp"
#include "agent/snapshots/messages.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/base/time.hpp"
#include "rendezvous/protocol/framing.hpp"

namespace ddprun::snapshots {
namespace {

namespace fs = std::filesystem;

constexpr const char* seal_name = "sealed";
constexpr const char* metadata_name = ".metadata";
constexpr std::string_view lock_prefix = ".lock-";
// Flushed in steps, so that a slow disk can be told from one that hangs.
constexpr std::size_t disk_chunk = std::size_t{32} << 20;

[[noreturn]] void fail(const char* verb, const fs::path& path, int error = errno) {
  throw std::system_error(error, std::generic_category(),
                          fmt::format("cannot {} {}", verb, path.native()));
}

UniqueFd open_file(const fs::path& path, int flags) {
  return UniqueFd(open(path.c_str(), flags | O_CLOEXEC, 0666));
}

bool is_there(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

void make_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail("create", path, error.value());
}

// Another node may remove a folder at any time, which leaves it empty here.
std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) fail("list", folder, error.value());
  return names;
}

std::string manifest_name(int rank) { return fmt::format("rank-{}.json", rank); }

std::vector<int> ranks_in(const fs::path& folder) {
  std::vector<int> ranks;
  for (const std::string& name : names_in(folder)) {
    const auto rank = parse_number<int>(replaced(replaced(name, "rank-", ""), ".json", ""));
    if (rank && name == manifest_name(*rank)) ranks.push_back(*rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

// Without locks on the file system, no job seems to hold anything.
bool is_locked(const fs::path& path) {
  const UniqueFd file = open_file(path, O_RDWR);
  return file && flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

}  // namespace

// Each job shares a lock on a file of its own among its nodes, and then looks at all the others.
bool CheckpointFolder::claim(const std::string& run) {
  if (lock_) return true;
  make_folder(root_);
  const fs::path own = root_ / (std::string(lock_prefix) + run);
  UniqueFd lock = open_file(own, O_RDWR | O_CREAT);
  if (!lock) fail("write to", root_);
  flock(lock.get(), LOCK_SH);
  for (const std::string& name : names_in(root_)) {
    if (!name.starts_with(lock_prefix) || name == own.filename()) continue;
    if (is_locked(root_ / name)) return false;
    unlink((root_ / name).c_str());
  }
  // A job that came in the same instant took the file for an abandoned one.
  if (!is_there(own)) return false;
  lock_ = std::move(lock);
  return true;
}

fs::path CheckpointFolder::folder_of(const Id& id) const {
  return root_ / fmt::format("step-{}-{}-{}", id.step, id.generation, id.tag);
}

std::map<Id, fs::path> CheckpointFolder::folders() const {
  std::map<Id, fs::path> found;
  for (const std::string& name : names_in(root_)) {
    const std::vector<std::string> words = split(name, '-');
    if (words.size() != 4 || words[3].size() != 2 * tag_bytes || !from_hex(words[3])) continue;
    const Id id{parse_number<int>(words[2]).value_or(0),
                parse_number<std::int64_t>(words[1]).value_or(0), words[3]};
    if (folder_of(id) == root_ / name) found[id] = root_ / name;
  }
  return found;
}

std::vector<Holding> CheckpointFolder::list() const {
  std::vector<Holding> holdings;
  for (const auto& [id, folder] : folders()) {
    const std::vector<int> ranks = ranks_in(folder);
    Holding holding{id, 0, RankSet::of(ranks), true, is_there(folder / seal_name)};
    for (auto rank = ranks.begin(); rank != ranks.end() && holding.world_size == 0; ++rank) {
      try {
        holding.world_size = read_manifest(id, *rank).world_size;
      } catch (const std::runtime_error&) {
        // Listed all the same, so that the attempt to read it tells what is wrong.
        if (*rank == ranks.back()) holding.world_size = *rank + 1;
      }
    }
    holdings.push_back(std::move(holding));
  }
  return holdings;
}

Manifest CheckpointFolder::read_manifest(const Id& id, int rank) const {
  const fs::path path = folder_of(id) / manifest_name(rank);
  if (access(path.c_str(), R_OK) != 0) fail("read", path);
  try {
    Manifest manifest = parse_manifest(proc::read_file(path, most_message_bytes));
    if (manifest.id != id || manifest.rank != rank)
      throw protocol::ProtocolError("it is misplaced");
    return manifest;
  } catch (const protocol::ProtocolError& error) {
    throw std::runtime_error(fmt::format("cannot read {}: {}", path.native(), error.what()));
  }
}

void CheckpointFolder::read_part(const Id& id, const Part& part) const {
  const fs::path path = folder_of(id) / file_name(part.name);
  const UniqueFd file = open_file(path, O_RDONLY);
  if (!file) fail("read", path);
  std::uint64_t done = 0;
  for (ssize_t size = 1; size > 0 && done < part.name.size; done += size) {
    size = read(file.get(), part.buffer->data() + done, part.name.size - done);
    if (size < 0) fail("read", path);
  }
  if (done < part.name.size || digest_of(part.bytes()) != part.name.digest)
    throw std::runtime_error(fmt::format("cannot read {}: it is damaged", path.native()));
}

void CheckpointFolder::write_file(const fs::path& path, const fs::path& draft, UniqueFd file,
                                  std::string_view bytes) {
  bool is_good = static_cast<bool>(file);
  while (is_good && !bytes.empty()) {
    const ssize_t size = ::write(file.get(), bytes.data(), std::min(bytes.size(), disk_chunk));
    is_good = size > 0 && fdatasync(file.get()) == 0;
    if (is_good) bytes.remove_prefix(size);
    ++progress_;
  }
  if (is_good && rename(draft.c_str(), path.c_str()) == 0) return;
  const int error = errno;
  unlink(draft.c_str());
  fail("write", path, error);
}

void CheckpointFolder::replace_file(const fs::path& path, std::string_view bytes) {
  const fs::path draft = path.native() + ".draft-" + random_hex(4);
  write_file(path, draft, open_file(draft, O_WRONLY | O_CREAT | O_EXCL), bytes);
}

// Nodes that share the disk mostly have the same parts. One writes, as long as it gets on.
void CheckpointFolder::write_part(const fs::path& path, std::string_view bytes) {
  const fs::path draft = path.native() + ".draft";
  std::uintmax_t seen = 0;
  for (TimePoint grew = Clock::now(); !is_there(path); std::this_thread::sleep_for(10ms)) {
    if (UniqueFd file = open_file(draft, O_WRONLY | O_CREAT | O_EXCL); file || errno != EEXIST) {
      write_file(path, draft, std::move(file), bytes);
      return;
    }
    std::error_code ignored;
    if (const std::uintmax_t size = fs::file_size(draft, ignored); size != seen) {
      seen = size;
      grew = Clock::now();
      ++progress_;
    }
    if (Clock::now() - grew > 3s) replace_file(path, bytes);
  }
}

void CheckpointFolder::write_once(const std::vector<Piece>& pieces) {
  const fs::path folder = folder_of(pieces.front().manifest.id);
  const auto flush = [](const fs::path& path) { fsync(open_file(path, O_RDONLY).get()); };
  make_folder(folder);
  for (const Piece& piece : pieces) {
    const fs::path path = folder / manifest_name(piece.manifest.rank);
    if (is_there(path)) continue;
    for (const PartPointer& part : piece.parts)
      write_part(folder / file_name(part->name), part->bytes());
    flush(folder);
    replace_file(path, manifest_text(piece.manifest));
  }
  flush(folder);
  flush(root_);
}

void CheckpointFolder::write(const std::vector<Piece>& pieces) {
  if (pieces.empty()) return;
  try {
    write_once(pieces);
  } catch (const std::system_error& error) {
    if (error.code().value() != ENOSPC && error.code().value() != EDQUOT) throw;
    remove_before(pieces.front().manifest.id, 1);
    write_once(pieces);
  }
}

bool CheckpointFolder::has_whole(const Id& id) const {
  const std::vector<int> ranks = ranks_in(folder_of(id));
  return !ranks.empty() && std::ssize(ranks) == read_manifest(id, ranks.front()).world_size;
}

// Nothing later than `id` is touched, so a node that was cut off cannot remove the job's work.
void CheckpointFolder::remove_before(const Id& id, int sealed_to_keep) {
  const std::map<Id, fs::path> all = folders();
  for (const auto& [each, folder] : all | std::views::reverse) {
    if (each >= id || (is_there(folder / seal_name) && sealed_to_keep-- > 0)) continue;
    // Without its manifests, what a kill leaves of it passes for nothing.
    unlink((folder / seal_name).c_str());
    unlink((folder / metadata_name).c_str());
    for (const int rank : ranks_in(folder)) unlink((folder / manifest_name(rank)).c_str());
    std::error_code ignored;
    fs::remove_all(folder, ignored);
    ++progress_;
  }
}

void CheckpointFolder::seal(const Id& id) {
  if (!open_file(folder_of(id) / seal_name, O_WRONLY | O_CREAT)) return;
  remove_before(id, 1);
}

void CheckpointFolder::publish(const Id& id) {
  const fs::path folder = folder_of(id);
  // Again if another node has added pieces meanwhile, or this file could replace a fuller one.
  std::vector<int> ranks;
  for (std::vector<int> now; (now = ranks_in(folder)) != ranks; ranks = now) {
    std::vector<PieceIndex> indexes;
    for (const int rank : now) {
      const Manifest manifest = read_manifest(id, rank);
      if (!manifest.has_index) continue;
      const PartName& index = manifest.parts.back();
      indexes.push_back({manifest.parts, proc::read_file(folder / file_name(index), index.size)});
      ++progress_;
    }
    if (const auto metadata = dcp_metadata(indexes))
      replace_file(folder / metadata_name, *metadata);
  }
  const std::map<Id, fs::path> all = folders();
  for (const fs::path& each : all | std::views::values | std::views::reverse) {
    if (!is_there(each / metadata_name)) continue;
    const fs::path draft = root_ / ("latest.draft-" + random_hex(4));
    // A file or folder of that name is the user's.
    if ((fs::is_symlink(root_ / "latest") || !is_there(root_ / "latest")) &&
        symlink(each.filename().c_str(), draft.c_str()) == 0) {
      rename(draft.c_str(), (root_ / "latest").c_str());
    }
    return;
  }
}

}  // namespace ddprun::snapshots
