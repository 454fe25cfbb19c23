#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "launcher/plan/installation.hpp"
#include "rendezvous/net/event_loop.hpp"
#include "rendezvous/protocol/launcher_messages.hpp"

namespace ddprun {

// What one launch sends to the hosts that lack it: ddprun itself, and the files of --sync. Each
// archive is made once, when a host first asks, and all hosts' progress is told together.
class Shipments {
 public:
  struct Parcel {
    std::string bytes;
    std::string sha256;   // only of ddprun itself
    std::string problem;  // why there are no bytes
  };

  using Ready = std::function<void(const std::shared_ptr<const Parcel>&)>;

  Shipments(Installation installation, std::optional<launcher_link::Sync> sync)
      : installation_(std::move(installation)), sync_(std::move(sync)) {}

  const Installation& installation() const { return installation_; }
  const std::optional<launcher_link::Sync>& sync() const { return sync_; }

  // Without indices, ddprun itself. `ready` is not called from within this call.
  void request(net::EventLoop& loop, const std::optional<std::vector<int>>& indices, Ready ready);

  // Each returns a line for the user, or nothing if that has been said, or was said just now.
  std::string note_start(const std::string& host, const Parcel& parcel,
                         std::optional<std::size_t> files);
  std::string note_progress(std::size_t bytes);
  std::string note_folder(const std::string& host, const launcher_link::Synced& synced);

 private:
  struct Entry {
    std::shared_ptr<const Parcel> parcel;
    std::vector<Ready> waiting;
  };

  Installation installation_;
  std::optional<launcher_link::Sync> sync_;
  std::map<std::optional<std::vector<int>>, Entry> entries_;
  std::set<const Parcel*> announced_;
  std::set<std::string> folders_;
  std::uint64_t total_ = 0;
  std::uint64_t sent_ = 0;
  TimePoint next_progress_ = never;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
