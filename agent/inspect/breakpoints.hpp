#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>

#include "agent/inspect/paused_rank.hpp"

namespace ddprun {

// This node's ranks that have stopped in the debugger, and what it knows of those on other nodes.
class Breakpoints {
 public:
  // `on_pause` is called for a rank that waits for someone to attach.
  Breakpoints(net::EventLoop& loop, std::string host, Duration patience, EmitEvent emit,
              std::function<void(int rank)> on_pause);

  void add(std::unique_ptr<net::Stream> stream, const protocol::Breakpoint& breakpoint);
  // For an Attach, Keys or Leave.
  void on_ask(const inspection::Ask& ask);
  void note(const job_event::Debugging& event);
  void open_post_mortem(int rank);
  void release_all();

  bool has(int rank) const;
  // Whether any rank of the job is in the debugger.
  bool hold_job() const { return Clock::now() < held_until_; }

 private:
  using State = job_event::Debugging::State;

  void attach(const inspection::Ask& ask, inspection::Attach size);
  void announce(PausedRank& paused);
  void tell(const PausedRank& paused, State state, bool is_reminder);
  void tend();

  net::EventLoop& loop_;
  std::string host_;
  Duration patience_;
  EmitEvent emit_;
  std::function<void(int)> on_pause_;
  std::list<PausedRank> paused_;
  bool nobody_comes_ = false;  // one wait was in vain, so a breakpoint in a loop waits no more
  std::map<int, TimePoint> leases_;  // by rank
  TimePoint held_until_;
  TimePoint last_attended_;  // any rank of the job
  net::Timer timer_;
};

}  // namespace ddprun
