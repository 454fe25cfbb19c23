#include "rendezvous/net/event_loop.hpp"

#include <csignal>
#include <mutex>
#include <utility>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

namespace ddprun::net {

namespace asio = boost::asio;
using boost::system::error_code;

struct EventLoop::State {
  std::mutex mutex;  // keeps the context alive while another thread posts to it
  std::unique_ptr<asio::io_context> context = std::make_unique<asio::io_context>(1);
};

EventLoop::EventLoop() : state_(std::make_shared<State>()) {}

EventLoop::~EventLoop() {
  const std::scoped_lock lock(state_->mutex);
  state_->context.reset();
}

void EventLoop::run() {
  const auto keep_running = asio::make_work_guard(context());
  context().run();
  context().restart();
}

void EventLoop::stop() { context().stop(); }

std::function<void(Callback)> EventLoop::mailbox() const {
  return [state = state_](Callback callback) {
    const std::scoped_lock lock(state->mutex);
    if (state->context) asio::post(*state->context, std::move(callback));
  };
}

asio::io_context& EventLoop::context() { return *state_->context; }

struct Timer::State {
  asio::steady_timer timer;
};

Timer::Timer(EventLoop& loop)
    : state_(std::make_unique<State>(State{asio::steady_timer(loop.context())})) {}

Timer::~Timer() = default;

void Timer::at(TimePoint deadline, Callback callback) {
  cancel();
  if (deadline == never) return;
  deadline_ = deadline;
  state_->timer.expires_at(deadline);
  state_->timer.async_wait(lifetime_.guard([this, callback = std::move(callback)](error_code) {
    deadline_ = never;
    callback();
  }));
}

void Timer::cancel() {
  if (!is_set()) return;
  deadline_ = never;
  lifetime_.renew();
  state_->timer.cancel();
}

struct ReadWatch::State {
  asio::posix::stream_descriptor descriptor;
};

ReadWatch::ReadWatch(EventLoop& loop, int fd, Callback callback)
    : state_(std::make_unique<State>(State{{loop.context(), fd}})), callback_(std::move(callback)) {
  arm();
}

ReadWatch::~ReadWatch() { state_->descriptor.release(); }

void ReadWatch::resume() {
  paused_ = false;
  arm();
}

void ReadWatch::arm() {
  if (paused_ || std::exchange(armed_, true)) return;
  state_->descriptor.async_wait(asio::posix::descriptor_base::wait_read,
                                lifetime_.guard([this](error_code) {
                                  armed_ = false;
                                  const auto alive = lifetime_.watch();
                                  if (const Callback callback = callback_; !paused_) callback();
                                  if (!alive.expired()) arm();
                                }));
}

struct SignalWatch::State {
  explicit State(asio::io_context& context) : signals(context) {}

  asio::signal_set signals;
};

SignalWatch::SignalWatch(EventLoop& loop, const std::vector<int>& signals,
                         std::function<void(int)> callback)
    : state_(std::make_unique<State>(loop.context())), callback_(std::move(callback)) {
  for (const int signal : signals) state_->signals.add(signal);
  arm();
}

SignalWatch::~SignalWatch() = default;

void SignalWatch::arm() {
  state_->signals.async_wait(lifetime_.guard([this](error_code, int signal) {
    arm();
    callback_(signal);
  }));
}

}  // namespace ddprun::net
