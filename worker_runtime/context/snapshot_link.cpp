#include "worker_runtime/context/snapshot_link.hpp"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <fstream>

#include <nlohmann/json.hpp>

#include "ddprun/error.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/codec.hpp"
#include "worker_runtime/context/deferred_sigterm.hpp"

namespace ddprun::runtime {
namespace {

using Json = nlohmann::json;

std::string snapshot_message(const char* type, Json body) {
  return Json{{"version", protocol::link_version}, {"type", type}, {"body", std::move(body)}}.dump(
      -1, ' ', false, Json::error_handler_t::replace);
}

Json own_origin() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> words;
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  if (!words.empty()) words.erase(words.begin());
  return {{"program", program_invocation_short_name}, {"arguments", words}};
}

struct stat status_of(const UniqueFd& file) {
  struct stat status{};
  fstat(file.get(), &status);
  return status;
}

std::span<char> map_whole(const UniqueFd& file) {
  const auto size = static_cast<std::size_t>(status_of(file).st_size);
  void* const memory =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
  if (memory == MAP_FAILED) throw Error("cannot map a snapshot: " + error_text(errno));
  madvise(memory, size, MADV_DONTDUMP);
  return {static_cast<char*>(memory), size};
}

}  // namespace

SnapshotLink::SnapshotLink(const std::string& address, int rank, ComputeDevice& device)
    : device_(device), socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_un place{.sun_family = AF_UNIX};
  const std::size_t length = address.copy(&place.sun_path[1], sizeof(place.sun_path) - 1, 1);
  if (!socket_ || connect(socket_.get(), reinterpret_cast<const sockaddr*>(&place),
                          offsetof(sockaddr_un, sun_path) + 1 + length) != 0) {
    throw Error("cannot reach ddprun's agent for snapshots: " + error_text(errno));
  }
  send(snapshot_message("hello", {{"rank", rank}, {"origin", own_origin()}}));
  std::vector<UniqueFd> files;
  const Json answer = Json::parse(receive(files)).at("body");
  if (const std::string refusal = answer.at("refusal"); !refusal.empty()) throw Error(refusal);
  if (!answer.at("step").is_null()) start_ = {answer.at("step"), answer.at("world_size")};
  page_ = reinterpret_cast<protocol::SnapshotPage*>(map_whole(files.at(0)).data());
  if (answer.at("defers_sigterm")) defer_sigterm(*page_);
}

SnapshotLink::~SnapshotLink() {
  for (const auto& [inode, mapping] : mappings_) unmap(mapping);
}

void SnapshotLink::unmap(const Mapping& mapping) {
  device_.unpin(mapping.memory.data());
  munmap(mapping.memory.data(), mapping.memory.size());
}

void SnapshotLink::send(const std::string& payload) {
  const std::string bytes = protocol::frame(payload, payload.size());
  for (std::size_t sent = 0; sent < bytes.size();) {
    const ssize_t size =
        TEMP_FAILURE_RETRY(::send(socket_.get(), &bytes[sent], bytes.size() - sent, MSG_NOSIGNAL));
    if (size < 0) throw Error("ddprun's agent is gone", Blame::lost_peer);
    sent += size;
  }
}

std::string SnapshotLink::receive(std::vector<UniqueFd>& files) {
  protocol::FrameReader frames;
  while (true) {
    if (std::optional<std::string> payload = frames.next()) return *payload;
    std::array<char, 1024> bytes{};
    iovec body{bytes.data(), bytes.size()};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(8 * sizeof(int))> control{};
    msghdr header{.msg_iov = &body,
                  .msg_iovlen = 1,
                  .msg_control = control.data(),
                  .msg_controllen = control.size()};
    const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(socket_.get(), &header, MSG_CMSG_CLOEXEC));
    if (size <= 0) throw Error("ddprun's agent is gone", Blame::lost_peer);
    if ((header.msg_flags & MSG_CTRUNC) != 0)
      throw Error("no descriptors are left for a snapshot; raise `ulimit -n`");
    if (const cmsghdr* const rights = CMSG_FIRSTHDR(&header)) {
      std::vector<int> numbers((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
      std::memcpy(numbers.data(), CMSG_DATA(rights), numbers.size() * sizeof(int));
      for (const int number : numbers) files.emplace_back(number);
    }
    frames.feed({bytes.data(), static_cast<std::size_t>(size)});
  }
}

SnapshotLink::Parts SnapshotLink::receive_parts() {
  std::vector<UniqueFd> files;
  const Json sizes = Json::parse(receive(files)).at("body").at("sizes");
  // The agent empties a buffer that it has no more use for.
  std::erase_if(mappings_, [this](const auto& entry) {
    const bool is_freed = status_of(entry.second.file).st_size == 0;
    if (is_freed) unmap(entry.second);
    return is_freed;
  });
  Parts parts;
  for (UniqueFd& file : files) {
    Mapping& mapping = mappings_[status_of(file).st_ino];
    if (!mapping.file) {
      mapping.memory = map_whole(file);
      mapping.file = std::move(file);
      device_.pin(mapping.memory.data(), mapping.memory.size());
    }
    parts.push_back(mapping.memory.first(sizes.at(parts.size())));
  }
  return parts;
}

SnapshotLink::Parts SnapshotLink::read(int rank) {
  send(snapshot_message("read", {{"rank", rank}}));
  Parts parts = receive_parts();
  if (parts.empty())
    throw Error("no node could deliver rank " + std::to_string(rank) + "'s part of the snapshot");
  return parts;
}

SnapshotLink::Parts SnapshotLink::reserve(std::int64_t step,
                                          const std::vector<std::uint64_t>& sizes,
                                          std::int64_t collectives, bool is_last) {
  send(snapshot_message("reserve", {{"step", step},
                                    {"sizes", sizes},
                                    {"counts", Json::array({collectives})},
                                    {"is_last", is_last}}));
  return receive_parts();
}

void SnapshotLink::commit(std::int64_t interval) {
  send(snapshot_message("commit", {{"interval", interval}}));
}

void SnapshotLink::finish() {
  send(snapshot_message("finish", Json::object()));
  receive_parts();
}

void SnapshotLink::decline(const std::string& why) {
  send(snapshot_message("decline", {{"why", why}}));
}

void SnapshotLink::refuse(const std::string& why) {
  send(snapshot_message("refuse", {{"why", why}}));
}

}  // namespace ddprun::runtime
