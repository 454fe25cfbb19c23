#include "agent/snapshots/retention.hpp"

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include "rendezvous/base/text.hpp"

namespace ddprun::snapshots {
namespace {

// Whether what the program had in its state could have brought it about.
bool may_come_from_state(const Cause& cause) {
  const bool was_killed = cause.exit_code == exit_code::signal_base + SIGKILL ||
                          cause.exit_code == exit_code::signal_base + SIGTERM;
  const bool is_from_outside = std::ranges::any_of(
      std::array{"OSError", "[Errno ", "Connection", "Timeout", "HTTP", "NCCL", "out of memory"},
      [&](const char* part) { return contains(cause.summary, part); });
  return !was_killed && !is_from_outside && !cause.is_hardware &&
         (cause.kind == CauseKind::exception || cause.kind == CauseKind::exit ||
          cause.kind == CauseKind::signal);
}

}  // namespace

void Retention::on_resume(const std::optional<Id>& id) {
  newest_ = id;
  if (earlier_ >= id) earlier_.reset();
  resumed_from_ = id ? std::optional(id->step) : std::nullopt;
  distrusted_.reset();
}

void Retention::on_whole(const Id& id, TimePoint now) {
  const bool is_past_failure = !failure_ || id.step > failure_->step;
  if (!earlier_ || (is_past_failure && now - earlier_since_ > 1min)) {
    earlier_ = newest_;
    earlier_since_ = now;
  }
  newest_ = id;
}

void Retention::on_end(const std::optional<Cause>& cause, std::int64_t step) {
  std::optional<Failure> failure;
  if (cause && may_come_from_state(*cause)) failure = {cause->summary, step};
  if (failure && failure == failure_ && std::exchange(gave_way_for_, failure) != failure)
    distrusted_ = resumed_from_;
  failure_ = std::move(failure);
}

}  // namespace ddprun::snapshots
