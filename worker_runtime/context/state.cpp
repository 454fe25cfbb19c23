// A rank's piece has two parts: the arrays one after another, and a text that describes them.

#include "ddprun/state.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <exception>
#include <future>
#include <limits>
#include <string_view>
#include <thread>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/base/blocked_signals.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/verdict.hpp"
#include "rendezvous/protocol/worker_messages.hpp"
#include "worker_runtime/collectives/collective_log.hpp"
#include "worker_runtime/context/snapshot_link.hpp"

namespace ddprun {
namespace {

using protocol::SnapshotPage;

// Of training time. The rest of 2 % is for what the agent's work takes from it.
constexpr double snapshot_budget = 0.015;

// A NaN's magnitude, as bits, is above that of infinity.
template <class Bits>
bool has_bits_above(std::span<const char> bytes, Bits infinity) {
  constexpr Bits magnitude = std::numeric_limits<Bits>::max() / 2;
  Bits highest = 0;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &bytes[at], sizeof(bits));
    highest = std::max<Bits>(highest, bits & magnitude);
  }
  return highest > infinity;
}

bool has_nan(std::span<const char> bytes, DataType type) {
  if (type == DataType::float32) return has_bits_above<std::uint32_t>(bytes, 0x7F800000);
  if (type == DataType::float16) return has_bits_above<std::uint16_t>(bytes, 0x7C00);
  return type == DataType::bfloat16 && has_bits_above<std::uint16_t>(bytes, 0x7F80);
}

}  // namespace

class State::Snapshots {
 public:
  Snapshots(Context& context, std::vector<Buffer> arrays, std::string description,
            const std::string& address)
      : context_(context),
        device_(dynamic_cast<runtime::ComputeDevice&>(context.device())),
        arrays_(std::move(arrays)),
        description_(std::move(description)),
        link_(address, context.rank(), device_) {
    description_ += description_.empty() ? "(bytes:" : " (bytes:";
    for (const Buffer& array : arrays_) {
      bytes_ += array.bytes();
      description_ += fmt::format(" {}", array.bytes());
    }
    description_ += ")";
  }

  Snapshots(const Snapshots&) = delete;
  Snapshots& operator=(const Snapshots&) = delete;

  // After a failure, a copy may never end.
  ~Snapshots() {
    try {
      if (std::uncaught_exceptions() == 0) settle();
    } catch (const std::exception&) {
      is_abandoned_ = true;
    }
    if (!finishing_.valid()) return;
    is_abandoned_ = true;
    finishing_.wait();
    if (download_) link_.leak_parts();
  }

  // Returns the step.
  std::int64_t restore() {
    const auto [step, world_size] = link_.start();
    if (!step) return 0;
    const runtime::SnapshotLink::Parts parts = link_.read(context_.rank() % world_size);
    const std::string_view stored(parts.back().data(), parts.back().size());
    if (stored != description_ || parts.front().size() != bytes_)
      refuse(fmt::format("it is of {}, not of {}", printable(stored, 200), description_));
    const char* from = parts.front().data();
    for (const Buffer& array : arrays_) {
      context_.device().upload(array.data, from, array.bytes());
      from += array.bytes();
    }
    for (int rank = 0; world_size != context_.world_size() && rank < world_size; ++rank) {
      if (link_.read(rank).front().data() != parts.front().data())
        refuse(fmt::format("its ranks' arrays differ, so it needs {} ranks again", world_size));
    }
    last_step_ = *step;
    return *step;
  }

  void commit(std::int64_t step) {
    SnapshotPage& page = link_.page();
    page.step = step;
    while (page.stop == SnapshotPage::hold) std::this_thread::sleep_for(1ms);
    const std::int64_t stop = page.stop;
    const bool is_last = stop > 0 && stop <= step;
    if (is_last || (stop == 0 && (step - page.base) % page.interval == 0))
      take(step, is_last, false);
    if (!is_last) return;
    settle();
    wait_for_release();
  }

  void finish(std::int64_t step) {
    take(step, true, true);
    settle();
    link_.finish();
  }

 private:
  // Unless it `must`, it leaves out a step that comes while the last snapshot is still under way.
  void take(std::int64_t step, bool must, bool is_last) {
    if (!must && finishing_.valid() && finishing_.wait_for(0s) != std::future_status::ready) return;
    settle();
    const TimePoint asked = Clock::now();
    const runtime::SnapshotLink::Parts parts =
        link_.reserve(step, {bytes_, description_.size()}, collectives(), is_last);
    if (parts.empty()) return;
    const TimePoint began = Clock::now();
    std::ranges::copy(description_, parts.back().begin());
    download_ = device_.begin_download(parts.front().data(), arrays_);
    // The exchange with the agent, without the mapping of new buffers.
    exchange_ = std::min(exchange_, began - asked);
    const Duration step_time = (began - last_time_) / std::max<std::int64_t>(step - last_step_, 1);
    last_step_ = step;
    last_time_ = Clock::now();
    const BlockedSignals inherited_by_the_thread;
    finishing_ = std::async(std::launch::async, &Snapshots::hand_over, this, parts.front(),
                            last_time_ - began + exchange_, step_time);
  }

  // On a thread of its own, which has the link until it ends.
  void hand_over(std::span<const char> rest, Duration cost, Duration step_time) {
    while (download_ && !download_->has_ended()) {
      if (is_abandoned_) return;
      std::this_thread::sleep_for(1ms);
    }
    for (std::size_t index = 0; index < arrays_.size(); ++index) {
      const Buffer& array = arrays_[index];
      if (has_nan(rest.first(array.bytes()), array.type)) {
        link_.decline(fmt::format("array {} holds NaN", index));
        return;
      }
      rest = rest.subspan(array.bytes());
    }
    const std::chrono::duration<double> whole = cost + (download_ ? download_->delay() : 0s);
    link_.commit(
        std::llround(std::ceil(whole / std::max<Duration>(step_time, 1ns) / snapshot_budget)));
  }

  // The device's stream waits for the copy, and only the device's own wait notices a lost peer.
  void settle() {
    if (!finishing_.valid()) return;
    if (finishing_.wait_for(0s) != std::future_status::ready) device_.wait();
    finishing_.get();
    download_.reset();
  }

  std::int64_t collectives() const {
    const std::vector<GroupProgress> groups = context_.communicator().log_.position().groups;
    return groups.empty() ? 0 : groups.front().entered;
  }

  void wait_for_release() const {
    while (link_.page().stop != SnapshotPage::released) std::this_thread::sleep_for(2ms);
    // The signal is on its way, and no further step should begin before it.
    std::this_thread::sleep_for(50ms);
  }

  [[noreturn]] void refuse(const std::string& why) {
    link_.refuse(why);
    wait_for_release();
    throw Error("cannot resume from the snapshot: " + why, Blame::own_fault, exit_code::usage);
  }

  Context& context_;
  runtime::ComputeDevice& device_;
  std::vector<Buffer> arrays_;
  std::string description_;
  std::uint64_t bytes_ = 0;
  runtime::SnapshotLink link_;
  std::int64_t last_step_ = 0;
  TimePoint last_time_ = Clock::now();
  Duration exchange_ = 1ms;
  std::unique_ptr<runtime::Download> download_;
  std::atomic<bool> is_abandoned_ = false;
  std::future<void> finishing_;
};

State::State(Context& context, std::vector<Buffer> arrays, const std::string& description) {
  const auto address = environment_variable(protocol::snapshot_socket_variable);
  if (!address) return;
  snapshots_ = std::make_unique<Snapshots>(context, std::move(arrays), description, *address);
  step_ = snapshots_->restore();
}

State::~State() = default;

void State::commit() {
  if (is_finished_) throw Error("State::commit came after State::finish, which must come last");
  ++step_;
  if (snapshots_) snapshots_->commit(step_);
}

void State::finish() {
  if (!std::exchange(is_finished_, true) && snapshots_) snapshots_->finish(step_);
}

}  // namespace ddprun
