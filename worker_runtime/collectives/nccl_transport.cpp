#include "worker_runtime/collectives/nccl_transport.hpp"

#include <algorithm>
#include <deque>
#include <exception>

#include "worker_runtime/collectives/nccl_link.hpp"
#include "worker_runtime/kernels/cuda_events.hpp"

namespace ddprun::runtime {
namespace {

// Once CUDA's queue is full behind a stuck collective, a launch blocks where no deadline sees it.
constexpr std::size_t most_in_flight = 64;

// Collectives run on a stream of their own, tied to the device's by events.
class NcclTransport : public Transport, public CudaDevice::Waiter {
 public:
  NcclTransport(const BackendRequest& request, CudaDevice& device)
      : log_(*request.log), device_(device), stream_(make_stream(true)), link_(request, device) {
    device_.wait_through(this);
  }
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;
  ~NcclTransport() override { device_.wait_through(nullptr); }

  void start(const Operation& operation, Ticket ticket) override {
    if (flights_.size() >= most_in_flight) wait_for(flights_.front().ticket, false);
    aborting_on_failure([&] {
      device_.select();
      Flight flight{ticket, operation.name(), events_.record(device_.stream())};
      make_wait(stream_.get(), flight.ready);
      // NCCL connects to a peer on first use, and waits for it there.
      const CollectiveLog::Waiting waiting(log_);
      link_.enqueue(operation, stream_.get());
      flight.done = events_.record(stream_.get());
      flights_.push_back(std::move(flight));
    });
  }

  bool is_done(Ticket ticket) override {
    if (finished_ < ticket) aborting_on_failure([&] { collect(); });
    return finished_ >= ticket;
  }

  void wait(Ticket ticket) override { wait_for(ticket, true); }

  void join(Ticket ticket) override {
    if (is_done(ticket)) return;
    aborting_on_failure([&] {
      Pause pause{events_.record(device_.stream())};
      make_wait(device_.stream(), flights_.at(ticket - flights_.front().ticket).done);
      pause.end = events_.record(device_.stream());
      pauses_.push_back(std::move(pause));
    });
  }

  void drain() override {
    if (failure_) std::rethrow_exception(failure_);
    if (!flights_.empty()) wait_for(flights_.back().ticket, false);
  }

  void wait_until(const std::function<bool()>& is_over) override { watch(is_over, false); }
  void settle_collectives() override { drain(); }

  ncclComm* nccl_communicator() const override { return link_.get(); }
  CUstream_st* stream() const override { return stream_.get(); }

 private:
  struct Flight {
    Ticket ticket = 0;
    std::string_view name;
    Event ready;  // the device's stream has reached it
    Event done;
  };

  // In which the device's stream waits for a collective.
  struct Pause {
    Event begin;
    Event end;
  };

  template <class Action>
  void aborting_on_failure(Action action) {
    if (failure_) std::rethrow_exception(failure_);
    try {
      action();
    } catch (const Error&) {
      failure_ = std::current_exception();
      link_.abort();
      throw;
    }
  }

  void wait_for(Ticket ticket, bool counts) {
    if (finished_ < ticket) watch([&] { return finished_ >= ticket; }, counts);
  }

  // The rank waits for others only once its own kernels have reached a collective.
  void watch(const std::function<bool()>& is_over, bool counts) {
    std::optional<CollectiveLog::Waiting> waiting;
    TimePoint last_look = Clock::now();
    const auto look = [&] {
      const bool was_over = is_over();
      collect();
      const TimePoint now = Clock::now();
      if (waiting && counts && pauses_.empty()) log_.add_waited(now - last_look);
      last_look = now;
      if (flights_.empty() || !has_happened(flights_.front().ready)) {
        waiting.reset();
      } else if (!waiting) {
        waiting.emplace(log_);
      }
      return was_over;
    };
    aborting_on_failure([&] {
      device_.poll_until(look, flights_.empty() ? "the GPU's work" : flights_.front().name);
    });
  }

  // A collective that has failed may let its kernel end as if it had not, so NCCL is asked last.
  void collect() {
    const auto running =
        std::ranges::find_if(flights_, [](const Flight& each) { return !has_happened(each.done); });
    link_.check();
    if (running != flights_.begin()) {
      finished_ = std::prev(running)->ticket;
      log_.finish_through(finished_);
      flights_.erase(flights_.begin(), running);
    }
    for (; !pauses_.empty() && has_happened(pauses_.front().end); pauses_.pop_front())
      log_.add_waited(time_between(pauses_.front().begin, pauses_.front().end));
  }

  CollectiveLog& log_;
  CudaDevice& device_;
  Stream stream_;
  NcclLink link_;
  EventPool events_;
  std::deque<Flight> flights_;
  std::deque<Pause> pauses_;
  Ticket finished_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

std::unique_ptr<Transport> connect_nccl(const BackendRequest& request, CudaDevice& device) {
  return std::make_unique<NcclTransport>(request, device);
}

}  // namespace ddprun::runtime
