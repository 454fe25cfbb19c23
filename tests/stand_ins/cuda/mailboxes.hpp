#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace stand_in {

// Ordered messages between the ranks of one communicator, as files in a folder. No call blocks.
class Mailboxes {
 public:
  Mailboxes(std::filesystem::path folder, int rank, int size, const std::string& introduction);
  Mailboxes(const Mailboxes&) = delete;
  Mailboxes& operator=(const Mailboxes&) = delete;
  ~Mailboxes() { leave(); }

  std::optional<std::string> introduction_of(int rank) const;
  bool has_left(int rank) const;
  void leave();

  void send(int to, const std::string& message);
  std::optional<std::string> receive(int from);

 private:
  std::filesystem::path folder_;
  int rank_;
  int lock_;  // held for as long as this rank is there
  std::vector<int> sent_;
  std::vector<int> received_;
};

}  // namespace stand_in
