#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "rendezvous/protocol/worker_messages.hpp"
#include "worker_runtime/collectives/transport.hpp"

namespace ddprun::runtime {

// A rank's way through its collectives, for its agent to read. Any thread may call it.
class CollectiveLog {
 public:
  // For as long as one lives, the rank waits for others.
  class Waiting {
   public:
    // Without a name, it waits for its oldest unfinished operation.
    explicit Waiting(CollectiveLog& log, std::string call = "");
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting();

   private:
    CollectiveLog& log_;
    bool is_outermost_;
  };

  static constexpr const char* initialisation = "initialisation";

  void open_group(int world_size, bool on_gpu);
  Ticket record(const Operation& operation);
  void finish_through(Ticket ticket);

  void count_step();
  void add_waited(Duration time);
  Duration waited() const;

  protocol::Pulse pulse() const;
  Position position() const;

 private:
  struct Entry {
    Ticket ticket = 0;
    std::int64_t number = 0;  // zero for a send or a receive
    Operation operation;
  };

  mutable std::mutex mutex_;
  std::optional<GroupProgress> group_;
  std::deque<Entry> entries_;  // the unfinished ones, after a few that are
  Ticket started_ = 0;
  Ticket finished_ = 0;
  std::int64_t calls_ = 0;
  std::optional<std::string> waiting_in_;
  Duration waited_{};
  std::deque<TimePoint> steps_;  // the latest
};

}  // namespace ddprun::runtime
