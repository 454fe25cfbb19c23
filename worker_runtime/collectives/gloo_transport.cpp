#include "worker_runtime/collectives/gloo_transport.hpp"

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "worker_runtime/collectives/gloo_operations.hpp"

namespace ddprun::runtime {
namespace {

// Gloo's collectives block, so a thread of their own works through them. A caller that has come to
// wait takes over whatever that thread has not begun.
class GlooTransport : public Transport {
 public:
  explicit GlooTransport(const BackendRequest& request)
      : log_(*request.log), operations_(request), thread_([this] { serve(); }) {}
  GlooTransport(const GlooTransport&) = delete;
  GlooTransport& operator=(const GlooTransport&) = delete;

  ~GlooTransport() override {
    {
      const std::scoped_lock lock(mutex_);
      is_closing_ = true;
    }
    changed_.notify_all();
    thread_.join();
  }

  void start(const Operation& operation, Ticket /*ticket*/) override {
    {
      const std::scoped_lock lock(mutex_);
      throw_if_failed();
      queue_.push_back(operation);
    }
    changed_.notify_all();
  }

  bool is_done(Ticket ticket) override {
    const std::scoped_lock lock(mutex_);
    if (finished_ < ticket) throw_if_failed();
    return finished_ >= ticket;
  }

  void wait(Ticket ticket) override {
    const TimePoint began = Clock::now();
    const CollectiveLog::Waiting waiting(log_);
    std::unique_lock lock(mutex_);
    while (finished_ < ticket) {
      throw_if_failed();
      if (can_run()) {
        run_next(lock);
      } else {
        changed_.wait(lock);
      }
    }
    log_.add_waited(Clock::now() - began);
  }

  void join(Ticket ticket) override { wait(ticket); }

  void drain() override {
    std::unique_lock lock(mutex_);
    const Ticket last = finished_ + std::ssize(queue_);
    lock.unlock();
    wait(last);
  }

 private:
  bool can_run() const { return !queue_.empty() && !is_running_ && !failure_; }

  void throw_if_failed() const {
    if (failure_) std::rethrow_exception(failure_);
  }

  void serve() {
    yield_to_other_threads();
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return is_closing_ || can_run(); });
      if (is_closing_) return;
      run_next(lock);
    }
  }

  void run_next(std::unique_lock<std::mutex>& lock) {
    const Operation operation = queue_.front();
    is_running_ = true;
    lock.unlock();
    std::exception_ptr failure;
    try {
      operations_.run(operation);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    is_running_ = false;
    failure_ = failure;
    if (!failure) {
      queue_.pop_front();
      log_.finish_through(++finished_);
    }
    changed_.notify_all();
  }

  CollectiveLog& log_;
  GlooOperations operations_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Operation> queue_;
  Ticket finished_ = 0;
  bool is_running_ = false;
  bool is_closing_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Transport> connect_gloo(const BackendRequest& request) {
  return std::make_unique<GlooTransport>(request);
}

}  // namespace ddprun::runtime
