// usage: collectives
// Runs every operation on every type, on whichever back end this rank has, and compares the results
// with sums that each rank works out for itself.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <thread>

#include <fmt/core.h>

#include "ddprun/ddprun.hpp"

namespace {

using namespace ddprun;
using Values = std::vector<double>;

void expect(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error(what);
}

// Small whole numbers, which every type holds exactly.
template <class T>
T stored(double value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {std::bit_cast<std::uint16_t>(static_cast<_Float16>(value))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {
        static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> 16)};
  } else if constexpr (std::is_same_v<T, std::int64_t>) {
    return static_cast<T>(value) * (T{1} << 33);
  } else {
    return static_cast<T>(value);
  }
}

template <class T>
class Exercises {
 public:
  Exercises(Context& context, const char* type, std::size_t part)
      : context_(context), communicator_(context.communicator()), type_(type), part_(part) {}

  void run() {
    for (const Reduction how : {Reduction::sum, Reduction::average, Reduction::min, Reduction::max})
      reductions(how);
    gathers();
    transfers();
  }

 private:
  // Multiples of the number of ranks, so that averages are whole too.
  Values of_rank(int rank) const {
    Values values(part_ * size_);
    for (std::size_t at = 0; at < values.size(); ++at)
      values[at] =
          size_ * (static_cast<double>((at * 5 + static_cast<std::size_t>(rank) * 3) % 7) - 3);
    return values;
  }

  Values part_of(const Values& values, int rank) const {
    const auto first = values.begin() + rank * static_cast<std::ptrdiff_t>(part_);
    return {first, first + static_cast<std::ptrdiff_t>(part_)};
  }

  Values gathered(const std::function<Values(int)>& from_rank) const {
    Values all;
    for (int rank = 0; rank < size_; ++rank)
      std::ranges::copy(from_rank(rank), std::back_inserter(all));
    return all;
  }

  DeviceArray<T> on_device(const Values& values) const {
    std::vector<T> converted(values.size());
    std::ranges::transform(values, converted.begin(), stored<T>);
    return {context_.device(), converted};
  }

  void compare(const char* what, const DeviceArray<T>& array, const Values& expected,
               std::size_t first = 0) const {
    const std::vector<T> found = array.download(first, expected.size());
    for (std::size_t at = 0; at < found.size(); ++at) {
      using Bytes = std::array<char, sizeof(T)>;
      expect(std::bit_cast<Bytes>(found[at]) == std::bit_cast<Bytes>(stored<T>(expected[at])),
             fmt::format("{} of {} x {} is wrong at {}", what, part_, type_, at));
    }
  }

  void reductions(Reduction how) {
    Values expected = of_rank(0);
    for (int rank = 1; rank < size_; ++rank) {
      std::ranges::transform(expected, of_rank(rank), expected.begin(),
                             [how](double left, double right) {
                               if (how == Reduction::min) return std::min(left, right);
                               return how == Reduction::max ? std::max(left, right) : left + right;
                             });
    }
    for (double& value : expected) value /= how == Reduction::average ? size_ : 1;

    const DeviceArray<T> all = on_device(of_rank(rank_));
    const DeviceArray<T> source = on_device(of_rank(rank_));
    const DeviceArray<T> own(context_.device(), part_);
    const Work first = communicator_.all_reduce(all, how);
    communicator_.reduce_scatter(source, own, how).wait();
    expect(first.is_done(), "operations finished out of order");
    compare("all_reduce", all, expected);
    compare("reduce_scatter", own, part_of(expected, rank_));
    compare("reduce_scatter's input", source, of_rank(rank_));
    communicator_.reduce_scatter(source, Buffer(source).part(rank_ * part_, part_), how).join();
    compare("reduce_scatter in place", source, part_of(expected, rank_), rank_ * part_);
  }

  void gathers() {
    const DeviceArray<T> values = on_device(of_rank(rank_));
    const DeviceArray<T> received(context_.device(), values.size());
    communicator_.all_to_all(values, received).join();
    compare("all_to_all", received,
            gathered([&](int rank) { return part_of(of_rank(rank), rank_); }));
    communicator_.all_gather(Buffer(values).part(0, part_), received).wait();
    compare("all_gather", received, gathered([&](int rank) { return part_of(of_rank(rank), 0); }));
    communicator_.all_gather(Buffer(values).part(rank_ * part_, part_), values).wait();
    compare("all_gather in place", values,
            gathered([&](int rank) { return part_of(of_rank(rank), rank); }));

    const DeviceArray<T> spread = on_device(of_rank(rank_));
    for (const Work work = communicator_.broadcast(spread, size_ - 1); !work.is_done();)
      std::this_thread::yield();
    compare("broadcast", spread, of_rank(size_ - 1));
  }

  void transfers() {
    const DeviceArray<T> sent = on_device(of_rank(rank_));
    const DeviceArray<T> received(context_.device(), sent.size());
    const int previous = (rank_ + size_ - 1) % size_;
    communicator_.send_receive(sent, (rank_ + 1) % size_, received, previous).wait();
    compare("send_receive", received, of_rank(previous));
    if (size_ > 1 && rank_ == 0) communicator_.send(sent, size_ - 1).wait();
    if (size_ > 1 && rank_ == size_ - 1) {
      communicator_.receive(received, 0).wait();
      compare("receive", received, of_rank(0));
    }
    communicator_.barrier().wait();
  }

  Context& context_;
  Communicator& communicator_;
  const char* type_;
  std::size_t part_;
  int rank_ = context_.rank();
  int size_ = context_.world_size();
};

void expect_refusal(const std::string& text, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    expect(std::string(error.what()).find(text) != std::string::npos, error.what());
    return;
  }
  expect(false, "nothing said: " + text);
}

void refusals(Context& context) {
  Communicator& all = context.communicator();
  const int size = context.world_size();
  DeviceArray<float> array(context.device(), std::size_t{4} * size);
  const Buffer values = array;
  expect_refusal("the root of a broadcast is -1", [&] { all.broadcast(values, -1).wait(); });
  expect_refusal("destination of a send is", [&] { all.send(values, size).wait(); });
  expect_refusal("reach itself only", [&] { all.send(values, context.rank()).wait(); });
  expect_refusal("parts of 3 x float32", [&] { all.all_gather(values.part(0, 3), values).wait(); });
  expect_refusal("overlap", [&] { all.all_to_all(values, values).wait(); });
  expect_refusal("is null", [&] { all.all_reduce({nullptr, 1, DataType::int32}).wait(); });
  expect_refusal("past the end", [&] { array.upload(std::vector<float>(array.size() + 1)); });

  Gradients gradients(context, {2, 0, 3});
  expect_refusal("no gradient 3", [&] { gradients.ready(3); });
  gradients.ready(2);
  expect_refusal("ready twice", [&] { gradients.ready(2); });
  expect_refusal("gradient 1 was not ready", [&] { gradients.finish(); });
}

// Rank 1 starts only after rank 0 has come back from starting, so a blocking call would hang.
void asynchrony(Context& context) {
  const DeviceArray<std::int32_t> count(context.device(), std::vector<std::int32_t>{1});
  Work work;
  if (context.rank() == 0) work = context.communicator().all_reduce(count);
  expect(context.rank() > 0 || context.world_size() == 1 || !work.is_done(),
         "done without its peers");
  context.require_same("turn", "", "");
  if (context.rank() > 0) work = context.communicator().all_reduce(count);
  work.wait();
  expect(count.download().front() == context.world_size(), "a late all_reduce is wrong");

  // From another thread, whose current device is 0, and with more than may be in flight.
  std::thread([&] {
    for (int round = 0; round < 100; ++round)
      work = context.communicator().all_reduce(count, Reduction::max);
    work.wait();
  }).join();
}

}  // namespace

int main() {
  return run_worker([](Context& context) {
    expect_refusal("call connect()", [&] { context.device(); });
    context.connect(std::chrono::seconds(60));
    const Communicator& communicator = context.communicator();
    expect((communicator.nccl_communicator() != nullptr) == context.has_gpu() &&
               (communicator.stream() != context.device().stream()) == context.has_gpu(),
           "the raw handles do not suit the back end");
    for (const std::size_t part : {0, 1, 1001}) {
      Exercises<float>(context, "float32", part).run();
      Exercises<Float16>(context, "float16", part).run();
      Exercises<BFloat16>(context, "bfloat16", part).run();
      Exercises<std::int32_t>(context, "int32", part).run();
      Exercises<std::int64_t>(context, "int64", part).run();
    }
    asynchrony(context);
    refusals(context);
    fmt::print("rank {} of {} is right on {}\n", context.rank(), context.world_size(),
               context.device().name());
  });
}
