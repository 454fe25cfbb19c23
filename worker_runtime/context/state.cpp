// A rank's piece has two parts: the arrays one after another, and a text that describes them.

#include "ddprun/state.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string_view>
#include <thread>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/verdict.hpp"
#include "rendezvous/protocol/worker_messages.hpp"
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
        arrays_(std::move(arrays)),
        description_(std::move(description)),
        link_(address, context.rank(), dynamic_cast<runtime::ComputeDevice&>(context.device())) {
    description_ += description_.empty() ? "(bytes:" : " (bytes:";
    for (const Buffer& array : arrays_) {
      bytes_ += array.bytes();
      description_ += fmt::format(" {}", array.bytes());
    }
    description_ += ")";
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
    if (is_last || (stop == 0 && (step - page.base) % page.interval == 0)) take(step);
    if (is_last) wait_for_release();
  }

 private:
  void take(std::int64_t step) {
    const TimePoint asked = Clock::now();
    const runtime::SnapshotLink::Parts parts = link_.reserve(step, {bytes_, description_.size()});
    if (parts.empty()) return;
    context_.device().wait();
    const TimePoint began = Clock::now();
    std::ranges::copy(description_, parts.back().begin());
    std::span<char> rest = parts.front();
    for (std::size_t index = 0; index < arrays_.size(); ++index) {
      const Buffer& array = arrays_[index];
      context_.device().download(rest.data(), array.data, array.bytes());
      if (has_nan(rest.first(array.bytes()), array.type)) {
        link_.decline(fmt::format("array {} holds NaN", index));
        return;
      }
      rest = rest.subspan(array.bytes());
    }
    // The exchange with the agent, without the mapping of new buffers.
    exchange_ = std::min(exchange_, began - asked);
    const std::chrono::duration<double> cost = Clock::now() - began + exchange_;
    const std::chrono::duration<double> training = began - last_time_;
    const double step_time = training.count() / static_cast<double>(step - last_step_);
    link_.commit(std::llround(std::ceil(cost.count() / snapshot_budget / step_time)));
    last_step_ = step;
    last_time_ = Clock::now();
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
  std::vector<Buffer> arrays_;
  std::string description_;
  std::uint64_t bytes_ = 0;
  runtime::SnapshotLink link_;
  std::int64_t last_step_ = 0;
  TimePoint last_time_ = Clock::now();
  Duration exchange_ = 1ms;
};

State::State(Context& context, std::vector<Buffer> arrays, const std::string& description) {
  const auto address = environment_variable(protocol::snapshot_socket_variable);
  if (!address) return;
  snapshots_ = std::make_unique<Snapshots>(context, std::move(arrays), description, *address);
  step_ = snapshots_->restore();
}

State::~State() = default;

void State::commit() {
  ++step_;
  if (snapshots_) snapshots_->commit(step_);
}

}  // namespace ddprun
