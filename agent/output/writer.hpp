#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "rendezvous/net/event_loop.hpp"
#include "rendezvous/protocol/unique_fd.hpp"

namespace ddprun {

struct Destination {
  Destination(UniqueFd descriptor, std::string description);

  UniqueFd fd;
  std::string name;
  bool is_pipe = false;
  bool is_broken = false;  // belongs to the writing thread
};

// Writes from another thread, because a pipe, terminal or disk can block for any length of
// time, and a descriptor that other processes share cannot be made non-blocking.
class Writer {
 public:
  // Beyond this it is full. It still takes what it is given; producers are to pause.
  static constexpr std::size_t capacity = std::size_t{512} << 10;

  struct Handlers {
    net::Callback on_room;
    // Once for a destination, which then discards what it is sent.
    std::function<void(const std::string& name, int error)> on_error;
  };

  Writer(net::EventLoop& loop, Handlers handlers);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer();

  void write(const std::shared_ptr<Destination>& destination, std::string_view bytes);
  bool is_full() const;

  // Calls back when everything is written, or when nothing could be for as long as `patience`.
  void flush(Duration patience, std::function<void(bool complete)> done);
  void lose_patience(Duration patience) { patience_ = std::min(patience_, patience); }

 private:
  struct Shared;

  void check_flush();

  std::shared_ptr<Shared> shared_;
  std::function<void(bool)> flushed_;
  Duration patience_ = Duration::max();
  std::uint64_t progress_seen_ = 0;
  TimePoint progress_at_;
  net::Timer timer_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
