#include "worker_runtime/collectives/collective_log.hpp"

namespace ddprun::runtime {

CollectiveLog::Waiting::Waiting(CollectiveLog& log, std::string call) : log_(log) {
  const std::scoped_lock lock(log_.mutex_);
  is_outermost_ = !log_.waiting_in_;
  if (!is_outermost_) return;
  log_.calls_ += call.empty() ? 0 : 1;
  log_.waiting_in_ = std::move(call);
}

CollectiveLog::Waiting::~Waiting() {
  const std::scoped_lock lock(log_.mutex_);
  if (is_outermost_) log_.waiting_in_.reset();
}

void CollectiveLog::open_group(int world_size, bool on_gpu) {
  const std::scoped_lock lock(mutex_);
  group_ = {.name = "world", .size = world_size, .on_gpu = on_gpu};
  ++calls_;
}

Ticket CollectiveLog::record(const Operation& operation) {
  const std::scoped_lock lock(mutex_);
  const bool is_collective = group_ && operation.kind != Operation::Kind::transfer;
  entries_.push_back({++started_, is_collective ? ++group_->entered : 0, operation});
  return started_;
}

void CollectiveLog::finish_through(Ticket ticket) {
  constexpr Ticket kept = 8;
  const std::scoped_lock lock(mutex_);
  finished_ = ticket;
  while (!entries_.empty() && entries_.front().ticket + kept <= finished_) entries_.pop_front();
}

void CollectiveLog::add_waited(Duration time) {
  const std::scoped_lock lock(mutex_);
  waited_ += time;
}

Duration CollectiveLog::waited() const {
  const std::scoped_lock lock(mutex_);
  return waited_;
}

void CollectiveLog::count_step() {
  constexpr std::size_t most = 16;
  const std::scoped_lock lock(mutex_);
  if (steps_.size() == most) steps_.pop_front();
  steps_.push_back(Clock::now());
}

protocol::Pulse CollectiveLog::pulse() const {
  const std::scoped_lock lock(mutex_);
  if (calls_ == 0) return {};
  protocol::Pulse pulse{.moves = calls_ + started_ + finished_,
                        .may_be_waiting = waiting_in_ || finished_ < started_,
                        .waited = waited_,
                        .collectives = calls_,
                        .doing = waiting_in_.value_or("")};
  if (steps_.size() > 1)
    pulse.step_time = std::max((steps_.back() - steps_.front()) / (std::ssize(steps_) - 1),
                               Clock::now() - steps_.back());
  return pulse;
}

Position CollectiveLog::position() const {
  const std::scoped_lock lock(mutex_);
  Position position{.call = waiting_in_.value_or(""),
                    .is_initialising = waiting_in_ == initialisation};
  if (!group_) return position;
  GroupProgress& group = position.groups.emplace_back(*group_);
  for (const Entry& entry : entries_) {
    const std::string name(entry.operation.name());
    if (entry.number != 0)
      group.recent.push_back({entry.number, name, entry.operation.size_text()});
    if (entry.ticket <= finished_) continue;
    if (waiting_in_ == "") {
      position.call = name;
      group.unfinished = entry.number;
    } else if (!waiting_in_) {
      // The program may be waiting in a call of its own, where nothing learns of completions.
      group.is_guess = true;
      group.unfinished = group.entered;
    }
    break;
  }
  return position;
}

}  // namespace ddprun::runtime
