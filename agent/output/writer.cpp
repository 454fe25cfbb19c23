#include "agent/output/writer.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <deque>
#include <mutex>
#include <utility>

#include "rendezvous/net/background.hpp"

namespace ddprun {
namespace {

constexpr std::size_t largest_write = std::size_t{128} << 10;

// The kernel keeps only small writes to a pipe whole, and another node's agent may share the pipe.
std::string_view next_piece(std::string_view bytes, bool is_pipe) {
  const std::size_t limit = is_pipe ? PIPE_BUF : largest_write;
  if (bytes.size() <= limit) return bytes;
  const std::size_t line_end = bytes.rfind('\n', limit - 1);
  return bytes.substr(0, line_end == std::string_view::npos ? largest_write : line_end + 1);
}

}  // namespace

Destination::Destination(UniqueFd descriptor, std::string description)
    : fd(std::move(descriptor)), name(std::move(description)) {
  struct stat status{};
  is_pipe = fstat(fd.get(), &status) == 0 && S_ISFIFO(status.st_mode);
}

struct Writer::Shared {
  struct Chunk {
    std::shared_ptr<Destination> destination;
    std::string bytes;
  };

  void drain() {
    std::unique_lock lock(mutex);
    while (!closing && !queue.empty()) {
      const Chunk chunk = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      write_out(*chunk.destination, chunk.bytes);
      lock.lock();

      unwritten -= chunk.bytes.size();
      if (unwritten <= capacity / 2 && full.exchange(false)) post(on_room);
      if (unwritten == 0 && is_flushing) post(on_empty);
    }
    is_draining = false;
  }

  void write_out(Destination& destination, std::string_view bytes) {
    while (!bytes.empty() && !destination.is_broken) {
      const std::string_view piece = next_piece(bytes, destination.is_pipe);
      const ssize_t written = ::write(destination.fd.get(), piece.data(), piece.size());
      if (written >= 0) {
        bytes.remove_prefix(written);
        ++progress;
      } else if (errno == EAGAIN) {
        pollfd writable{.fd = destination.fd.get(), .events = POLLOUT};
        poll(&writable, 1, -1);
      } else if (errno != EINTR) {
        destination.is_broken = true;
        post([report = on_error, name = destination.name, error = errno] { report(name, error); });
      }
    }
  }

  std::function<void(net::Callback)> post;
  net::Callback on_room;
  net::Callback on_empty;
  std::function<void(const std::string&, int)> on_error;

  std::mutex mutex;
  std::deque<Chunk> queue;
  bool is_draining = false;
  bool is_flushing = false;
  bool closing = false;
  std::atomic<std::size_t> unwritten = 0;
  std::atomic<bool> full = false;
  std::atomic<std::uint64_t> progress = 0;
};

Writer::Writer(net::EventLoop& loop, Handlers handlers)
    : shared_(std::make_shared<Shared>()), timer_(loop) {
  shared_->post = loop.mailbox();
  shared_->on_room = lifetime_.guard(std::move(handlers.on_room));
  shared_->on_error = lifetime_.guard(std::move(handlers.on_error));
  shared_->on_empty = lifetime_.guard([this] { check_flush(); });
}

Writer::~Writer() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->closing = true;
}

void Writer::write(const std::shared_ptr<Destination>& destination, std::string_view bytes) {
  if (bytes.empty()) return;
  {
    const std::scoped_lock lock(shared_->mutex);
    auto& queue = shared_->queue;
    if (queue.empty() || queue.back().destination != destination ||
        queue.back().bytes.size() + bytes.size() > largest_write) {
      queue.push_back({destination, {}});
    }
    queue.back().bytes.append(bytes);
    shared_->unwritten += bytes.size();
    if (shared_->unwritten > capacity) shared_->full = true;
    if (std::exchange(shared_->is_draining, true)) return;
  }
  net::run_on_thread([shared = shared_] { shared->drain(); });
}

bool Writer::is_full() const { return shared_->full; }

void Writer::flush(Duration patience, std::function<void(bool)> done) {
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->is_flushing = true;
  }
  lose_patience(patience);
  flushed_ = std::move(done);
  if (progress_at_ == TimePoint()) progress_at_ = Clock::now();
  check_flush();
}

void Writer::check_flush() {
  if (!flushed_) return;
  if (const std::uint64_t progress = shared_->progress; progress != progress_seen_) {
    progress_seen_ = progress;
    progress_at_ = Clock::now();
  }
  const bool complete = shared_->unwritten == 0;
  if (complete) progress_at_ = {};
  if (complete || Clock::now() - progress_at_ >= patience_) {
    timer_.cancel();
    std::exchange(flushed_, nullptr)(complete);
  } else {
    timer_.after(100ms, [this] { check_flush(); });
  }
}

}  // namespace ddprun
