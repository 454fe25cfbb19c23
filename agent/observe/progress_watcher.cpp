#include "agent/observe/progress_watcher.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "agent/observe/work_counters.hpp"
#include "agent/process/proc_fs.hpp"
#include "rendezvous/net/interfaces.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {
namespace {

constexpr Duration time_to_answer = 20ms;
constexpr int polls_per_ras_query = 3;
// A program that holds the GIL for this many polls is treated like one without the Python hook.
constexpr int polls_until_mute = 5;

std::optional<protocol::Pulse> pulse_of(const Worker& worker) {
  const Registrant* const trainer = worker.trainer();
  return trainer != nullptr && trainer->stream ? trainer->pulse : std::nullopt;
}

TimePoint last_output_of(const Worker& worker) {
  TimePoint last;
  for (const auto& channel : worker.channels) last = std::max(last, channel->tail().last_written());
  return last;
}

ProgressSample sample_of(const Worker& worker, bool stands_still, const net::TcpSockets* traffic) {
  ProgressSample sample{.is_alive = worker.is_alive() && worker.process.pid() != 0,
                        .pulse = pulse_of(worker)};
  if (!sample.is_alive || (!sample.is_blind() && !stands_still)) return sample;
  const std::vector<int> family = proc::family_of(worker.process.pid());
  const Work work = sample.pulse ? work_of(family, worker.training_pid(), sample.pulse->thread)
                                 : work_of(family, 0, 0);
  sample.cpu_ticks = work.cpu_ticks;
  sample.io_bytes = work.io_bytes;
  const int trainer = worker.training_pid();
  sample.main_thread = work_of_thread(trainer, trainer);
  sample.shows_work = true;
  if (traffic != nullptr) {
    std::uint64_t& bytes = sample.tcp_bytes.emplace();
    for (const net::TcpSocket& socket : sockets_of(family, *traffic)) bytes += socket.bytes_moved;
  }
  sample.last_output = last_output_of(worker);
  return sample;
}

}  // namespace

ProgressWatcher::ProgressWatcher(net::EventLoop& loop, std::deque<Worker>& workers,
                                 const protocol::Assignment& node,
                                 std::optional<Duration> threshold, bool has_gpus,
                                 Environment& environment, EmitEvent emit,
                                 std::function<bool()> is_held)
    : loop_(loop),
      workers_(workers),
      asks_nccl_(node.node_rank == 0),
      store_port_(node.master_port),
      threshold_(threshold.value_or(1h)),
      interval_(timing::progress_poll(threshold_)),
      emit_(std::move(emit)),
      is_held_(std::move(is_held)),
      tracker_(node.workers, threshold_),
      timer_(loop) {
  if (!threshold) return;
  if (has_gpus && node.world_size > 1) ras_.emplace(loop, environment);
  timer_.after(interval_, [this] { poll(); });
}

void ProgressWatcher::poll() {
  std::vector<int> in_mpi;
  for (Worker& worker : workers_) {
    if (Registrant* const trainer = worker.trainer()) trainer->ask_for_pulse();
    // A look pauses the rank, so one that shows progress anyway is spared.
    const bool moves = pulse_of(worker).value_or(protocol::Pulse()).moves &&
                       !tracker_.stands_still(worker.facts.local_rank);
    if (worker.is_in_mpi() && !moves && last_output_of(worker) < Clock::now() - interval_)
      in_mpi.push_back(worker.training_pid());
  }
  mpi_calls_.look_at(std::move(in_mpi));
  timer_.after(time_to_answer, [this] { collect(); });
}

void ProgressWatcher::collect() {
  timer_.after(interval_ - time_to_answer, [this] { poll(); });
  if (is_held_()) {
    tracker_ = ProgressTracker(static_cast<int>(workers_.size()), threshold_);
    last_poll_ = Clock::now();
    if (ras_) ras_->forget();
    if (std::exchange(was_standing_, false)) emit_(lifecycle::Observed{protocol::Standstill{}});
    return;
  }
  std::vector<ProgressSample> samples;
  bool is_any_blind = false;
  std::optional<net::TcpSockets> traffic;
  for (const Worker& worker : workers_) {
    const int local = worker.facts.local_rank;
    // Listing a crowded machine's sockets takes a while, so it waits until a rank seems idle.
    const bool seems_idle = worker.is_alive() && tracker_.idle_for(local) >= threshold_ / 8;
    if (seems_idle && !traffic) traffic = net::list_connections();
    samples.push_back(
        sample_of(worker, tracker_.stands_still(local), seems_idle ? &*traffic : nullptr));
    if (worker.is_in_mpi()) samples.back().mpi_site = mpi_calls_.site_of(worker.training_pid());
    const Registrant* const trainer = worker.trainer();
    is_any_blind = is_any_blind || samples.back().is_blind() ||
                   (trainer != nullptr && trainer->unanswered_polls >= polls_until_mute);
  }
  // A scheduler may have suspended the whole job, agent and all.
  const TimePoint now = Clock::now();
  ProgressTracker::News news =
      tracker_.take(samples, std::min(now - std::exchange(last_poll_, now), interval_ + 250ms));

  if (nccl_sees_stall(is_any_blind) && news.standing.empty()) news.standing = {0};
  for (int& rank : news.standing) rank = workers_[rank].facts.rank;
  if (std::exchange(was_standing_, !news.standing.empty()) || was_standing_)
    emit_(lifecycle::Observed{protocol::Standstill{std::move(news.standing)}});
  if (!news.pace) return;
  for (const Worker& worker : workers_) news.pace->gpu_warnings.push_back(gpu_warning_of(worker));
  emit_(lifecycle::Observed{std::move(*news.pace)});
}

bool ProgressWatcher::nccl_sees_stall(bool is_any_blind) {
  if (!ras_ || !asks_nccl_) return false;
  if (!is_any_blind) {
    ras_->forget();
  } else if (last_poll_ >= next_ras_query_) {
    next_ras_query_ = last_poll_ + polls_per_ras_query * interval_;
    ras_->query();
  }
  const std::vector<NcclLag> lags = ras_->lags();
  return !lags.empty() && lags.front().still_for >= threshold_;
}

void ProgressWatcher::survey(protocol::Survey request, std::vector<StoreWait> store_waits) {
  store_waits_ = std::move(store_waits);
  tracker_.expect_wakes(std::numeric_limits<int>::max());
  const auto look = [this, request = std::move(request)] {
    snapshot_taker_.emplace(loop_, workers_, request.debug_ranks,
                            [this, round = request.round](std::vector<RankSnapshot> ranks) {
                              on_surveyed(round, std::move(ranks));
                            });
  };
  if (ras_ && !ras_->lags().empty()) {
    ras_->refresh(look);
  } else {
    look();
  }
}

void ProgressWatcher::on_surveyed(int round, std::vector<RankSnapshot> ranks) {
  protocol::NodeSnapshot snapshots{
      .round = round, .ranks = std::move(ranks), .store_waits = std::move(store_waits_)};
  tracker_.expect_wakes(2);
  std::optional<net::TcpSockets> to_store;
  for (int local = 0; local < std::ssize(snapshots.ranks); ++local) {
    RankSnapshot& snapshot = snapshots.ranks[local];
    // Polls can miss sends and receives, which the full record shows.
    snapshot.still_for = std::min(tracker_.still_for(local, pulse_of(workers_[local])),
                                  snapshot.position.since_last_call.value_or(Duration::max()));
    snapshot.idle_for = std::min(snapshot.still_for, tracker_.idle_for(local));
    snapshot.is_working = snapshot.idle_for < threshold_ / 2 && snapshot.has_answered;
    snapshot.dormant_for = tracker_.dormant_for(local);
    snapshot.is_idle = tracker_.is_idle(local);
    if (!snapshot.position.may_wait_in_store) continue;
    if (!to_store) to_store = net::list_connections(store_port_);
    for (const net::TcpSocket& socket : sockets_of({snapshot.pid}, *to_store))
      snapshot.store_clients.push_back(socket.local.text());
  }
  if (ras_) {
    snapshots.lags = ras_->lags();
    for (net::Interface& interface : net::list_interfaces()) {
      if (snapshots.addresses.size() < protocol::max_addresses)
        snapshots.addresses.push_back(std::move(interface.address));
    }
  }
  trim_for_sending(snapshots);
  emit_(lifecycle::Observed{std::move(snapshots)});
}

}  // namespace ddprun
