#include "agent/snapshots/service.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <ranges>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "agent/snapshots/session.hpp"
#include "rendezvous/net/local_socket.hpp"

namespace ddprun::snapshots {

Service::Service(net::EventLoop& loop, const AgentConfig& config, const OwnCgroups& cgroups,
                 const std::string& socket_name, Outlets outlets)
    : node_(loop, config, cgroups, std::move(outlets)), slow_close_(loop) {
  if (!config.may_restart() && !node_.disk) return;
  // Set even if there is no socket, so that a worker fails rather than trains unprotected.
  address_ = "@" + socket_name + "-snapshots";
  listener_ = net::listen_local(address_.substr(1));
  if (listener_) watch_.emplace(loop, listener_.get(), [this] { accept(); });
}

Service::~Service() = default;

void Service::accept() {
  UniqueFd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket || !net::is_own_user(socket.get()) || !assignment_) return;
  if (!session_) session_ = std::make_unique<Session>(node_, *assignment_);
  was_used_ = true;
  try {
    session_->admit(std::move(socket));
  } catch (const std::system_error& error) {
    node_.warn("admit", error.what());
  }
}

void Service::begin_attempt(const protocol::Assignment& assignment) {
  if (session_) node_.reached = session_->furthest_step();
  session_.reset();
  assignment_ = assignment;
}

void Service::deliver(const protocol::Posting& posting) {
  if (session_) session_->deliver(posting);
}

void Service::note(const JobEvent& event) {
  const auto* const ended = std::get_if<job_event::AttemptEnded>(&event);
  if (ended == nullptr || !session_) return;
  const std::vector<Cause>& causes = ended->verdict.causes;
  node_.retention.on_end(causes.empty() ? std::nullopt : std::optional(causes.front()),
                         session_->furthest_step());
}

void Service::end_attempt(const lifecycle::AskToEnd& request, net::Callback signal_workers) {
  // Only SIGTERM may be a drain, after which other nodes go on.
  const bool has_use = node_.disk || request.signal == SIGTERM;
  if (session_ && !request.after_failure && has_use) {
    session_->save_and_stop(std::move(signal_workers));
    return;
  }
  signal_workers();
  if (session_) session_->release_ranks();
}

// The newest that is known to be whole, and before it any later one that may be.
std::vector<std::vector<Piece>> Service::last_snapshots() const {
  std::vector<std::vector<Piece>> snapshots;
  const std::vector<Holding> holdings = node_.store.holdings();
  for (const Holding& holding : holdings | std::views::reverse) {
    std::vector<Piece> pieces = node_.store.pieces_of(holding.id);
    const bool has_own = std::ranges::count(pieces, false, &Piece::is_copy) >=
                         (assignment_ ? assignment_->workers : 0);
    if (holding.id == node_.retention.newest() ||
        (holding.id > node_.retention.newest() && has_own)) {
      snapshots.push_back(std::move(pieces));
    }
  }
  return snapshots;
}

void Service::close(const Verdict& verdict, net::Callback done) {
  const std::string& folder = node_.config.checkpoint_dir;
  if (session_ && verdict.succeeded()) session_->compare_last_steps();
  std::vector<std::vector<Piece>> snapshots = last_snapshots();
  if (node_.disk && snapshots.empty() && assignment_ && verdict.succeeded()) {
    node_.tell_job(fmt::format(
        "warning: nothing was saved in {}: {}", folder,
        was_used_ ? "no step was committed by every rank"
                  : "the program uses neither ddprun.State nor a trainer that ddprun knows"));
  }
  if (!node_.disk || snapshots.empty() || node_.is_refused) {
    done();
    return;
  }
  on_closed_ = std::move(done);
  slow_close_.after(1s, [this, folder] {
    node_.tell_job(fmt::format("writing the last snapshot to {}; Ctrl-C gives that up", folder));
  });
  node_.disk->save_last(std::move(snapshots), [this, folder](const DiskWorker::LastSave& saved) {
    if (!saved.problem.empty()) {
      node_.warn("last", "the last snapshot is not saved: " + saved.problem);
    } else if (saved.id) {
      const std::int64_t reached = session_ ? session_->furthest_step() : 0;
      node_.tell_job(fmt::format(
          "the snapshot of step {} is in {}{}", saved.id->step, folder,
          reached > saved.id->step ? fmt::format("; training had come to step {}", reached) : ""));
    }
    abandon();
  });
}

void Service::abandon() {
  slow_close_.cancel();
  if (on_closed_) std::exchange(on_closed_, nullptr)();
}

}  // namespace ddprun::snapshots
