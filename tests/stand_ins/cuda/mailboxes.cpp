#include "mailboxes.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <utility>

namespace stand_in {
namespace {

using std::to_string;

void write_whole(const std::filesystem::path& path, const std::string& text) {
  const std::string unfinished = path.string() + ".part";
  std::ofstream(unfinished, std::ios::binary) << text;
  std::filesystem::rename(unfinished, path);
}

std::optional<std::string> read_if_there(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

}  // namespace

Mailboxes::Mailboxes(std::filesystem::path folder, int rank, int size,
                     const std::string& introduction)
    : folder_(std::move(folder)),
      rank_(rank),
      lock_(open((folder_ / (to_string(rank) + ".lock")).c_str(), O_CREAT | O_RDWR | O_CLOEXEC,
                 0600)),
      sent_(size),
      received_(size) {
  flock(lock_, LOCK_EX);
  write_whole(folder_ / to_string(rank), introduction);
}

std::optional<std::string> Mailboxes::introduction_of(int rank) const {
  return read_if_there(folder_ / to_string(rank));
}

bool Mailboxes::has_left(int rank) const {
  const int theirs = open((folder_ / (to_string(rank) + ".lock")).c_str(), O_RDONLY | O_CLOEXEC);
  const bool is_free = flock(theirs, LOCK_SH | LOCK_NB) == 0;
  close(theirs);
  return is_free;
}

void Mailboxes::leave() {
  if (lock_ >= 0) close(std::exchange(lock_, -1));
}

void Mailboxes::send(int to, const std::string& message) {
  write_whole(folder_ / (to_string(rank_) + "-" + to_string(to) + "-" + to_string(sent_.at(to)++)),
              message);
}

std::optional<std::string> Mailboxes::receive(int from) {
  const auto path =
      folder_ / (to_string(from) + "-" + to_string(rank_) + "-" + to_string(received_.at(from)));
  std::optional<std::string> message = read_if_there(path);
  if (message && std::filesystem::remove(path)) ++received_[from];
  return message;
}

}  // namespace stand_in
