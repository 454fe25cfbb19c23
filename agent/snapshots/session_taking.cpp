// How a snapshot is taken. Each rank reserves buffers, fills them and commits. When all of a node's
// have, the node copies their pieces to its buddy and tells the leader that it holds the step. When
// all nodes do, the step is safe, and replaces the one before.
//
// The last snapshot, after training, needs no such turn: it counts once all its pieces are there.

#include <algorithm>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "agent/snapshots/session.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun::snapshots {

std::int64_t Session::furthest_step() const {
  std::int64_t step = 0;
  for (const auto& [number, rank] : ranks_) step = std::max(step, rank.link->page().step.load());
  return step;
}

void Session::compare_last_steps() const {
  const auto step_of = [](const auto& each) { return each.second.link->page().step.load(); };
  if (ranks_.empty() || is_disbanded_) return;
  const auto [least, most] = std::ranges::minmax_element(ranks_, {}, step_of);
  if (step_of(*least) == step_of(*most)) return;
  node_.warn("unequal", fmt::format("ranks commit unequally: rank {} ended at commit {}, and rank "
                                    "{} at commit {}; snapshots may mix steps",
                                    least->first, step_of(*least), most->first, step_of(*most)));
}

std::vector<Piece> Session::own_pieces(const Id& id) const {
  std::vector<Piece> pieces = node_.store.pieces_of(id);
  std::erase_if(pieces, [](const Piece& piece) { return piece.is_copy; });
  return pieces;
}

void Session::set_schedule() {
  for (const auto& [number, rank] : ranks_) {
    rank.link->page().base = base_;
    rank.link->page().interval = node_.interval * backoff_;
  }
}

bool Session::takes(const Rank& rank, std::int64_t step) {
  if (is_disbanded_ || step < floor_) return false;
  if (!candidate_ || (is_for_stop(step) && candidate_->step < step)) candidate_ = {step};
  if (candidate_->step == step) return true;
  last_skipped_ = std::max(last_skipped_, step);
  // This rank has passed the candidate without taking it.
  if (step > candidate_->step && rank.reserved != candidate_->step) raise_floor(step + 1);
  return false;
}

void Session::on(int number, Rank& rank, with_rank::Reserve reserve) {
  rank.link->take_back();
  const bool is_sound = !reserve.sizes.empty() && reserve.sizes.size() <= most_parts;
  // A resumed job that had no step left has that snapshot already.
  const bool is_wanted_as_last = !is_disbanded_ && reserve.step > begin_.generation.step;
  if (reserve.is_last) rank.link->page().step = reserve.step;
  if (!is_sound || !(reserve.is_last ? is_wanted_as_last : takes(rank, reserve.step))) {
    rank.link->lend({}, {});
    return;
  }
  report({number, reserve.step, std::move(reserve.counts), reserve.is_last});
  std::string problem;
  std::vector<BufferPointer> buffers = node_.store.allocate(reserve.sizes, number, problem);
  if (buffers.empty()) {
    rank.link->lend({}, {});
    give_up(reserve.step, "memory", problem);
    return;
  }
  rank.reserved = reserve.step;
  rank.is_last = reserve.is_last;
  std::erase_if(node_.visited_at,
                [this](const auto& each) { return node_.store.pieces_of(each.first).empty(); });
  node_.visited_at[rank.is_last ? as_last(id_of(reserve.step)) : id_of(reserve.step)] =
      Clock::now();
  rank.link->lend(std::move(buffers), std::move(reserve.sizes));
}

// Ranks that agree cost the leader one message for their node.
void Session::report(Counted counted) {
  const auto told = [](const Counted& each) {
    return std::tie(each.step, each.counts, each.is_last);
  };
  if ((counted.counts.empty() && !counted.is_last) || told(counted) == told(counted_)) return;
  counted_ = std::move(counted);
  tell_leader(counted_);
}

void Session::on(const Unequal& unequal) {
  node_.store.close_after(id_of(base_));
  candidate_.reset();
  is_disbanded_ = true;
  node_.tell_job(
      fmt::format("warning: ranks commit unequally: {}. A snapshot would mix steps, so there are "
                  "no more{}; have every rank commit at the same points",
                  printable(unequal.how),
                  node_.retention.newest() ? fmt::format(" after that of step {}", base_) : ""));
  end_stop();
}

void Session::on(int number, Rank& rank, const with_rank::Decline& decline) {
  rank.link->take_back();
  give_up(rank.reserved, "declined", fmt::format("on rank {}, {}", number, printable(decline.why)));
}

void Session::give_up(std::int64_t step, const std::string& kind, const std::string& why) {
  constexpr std::int64_t longest_backoff = 64;
  node_.warn(kind,
             fmt::format("step {} gets no snapshot: {}; {}", step, why,
                         node_.retention.newest() ? fmt::format("that of step {} stays", base_)
                                                  : "there is none yet"));
  if (step >= floor_) backoff_ = std::min(2 * backoff_, longest_backoff);
  set_schedule();
  raise_floor(step + 1);
  if (is_for_stop(step)) tell_leader(Disband{});
}

void Session::on(int number, Rank& rank, with_rank::Commit commit) {
  RankLink::Loan loan = rank.link->take_back();
  const bool is_wanted = rank.is_last || (candidate_ && candidate_->step == rank.reserved);
  if (loan.buffers.empty() || !is_wanted) return;
  const Manifest manifest{.id = rank.is_last ? as_last(id_of(rank.reserved)) : id_of(rank.reserved),
                          .rank = number,
                          .world_size = place_.world_size,
                          .origin = rank.origin,
                          .has_index = commit.has_index};
  const auto digest = [filled = std::move(loan)] {
    std::vector<Part> parts;
    for (std::size_t index = 0; index < filled.buffers.size(); ++index) {
      Part& part = parts.emplace_back(Part{{.size = filled.sizes[index]}, filled.buffers[index]});
      part.name.digest = digest_of(part.bytes());
    }
    return parts;
  };
  ++rank.undigested;
  net::run_in_background(node_.loop, lifetime_, digest, [=, this, &rank](std::vector<Part> parts) {
    Manifest named = manifest;
    for (const Part& part : parts) named.parts.push_back(part.name);
    if (is_last(named.id)) {
      keep_last(named, std::move(parts));
    } else {
      on_digested(named, std::move(parts), commit.interval);
    }
    --rank.undigested;
    if (rank.is_finishing) on(number, rank, with_rank::Finish{});
  });
}

void Session::keep_last(const Manifest& manifest, std::vector<Part> parts) {
  node_.store.fill({std::move(parts)}, {manifest}, [](int) { return true; });
  std::vector<Piece> pieces = own_pieces(manifest.id);
  if (begin_.buddy && std::ssize(pieces) == place_.workers)
    transfers_.send(std::move(pieces), *begin_.buddy, credentials_, [](const auto&) {});
}

// The rank waits, or the job could end before its last piece is stored.
void Session::on(int number, Rank& rank, with_rank::Finish /*finish*/) {
  rank.is_finishing = rank.undigested > 0;
  if (rank.is_finishing) return;
  on(number, rank, with_rank::Leave{});
  rank.link->lend({}, {});
}

void Session::on(int /*number*/, Rank& rank, with_rank::Leave /*leave*/) {
  rank.is_done = true;
  end_stop_if_done();
}

// Not before the step is agreed, since other nodes may be waiting for this one's answer.
void Session::end_stop_if_done() {
  if (stop_ > 0 &&
      std::ranges::all_of(ranks_, [](const auto& each) { return each.second.is_done; }))
    end_stop();
}

void Session::on_digested(const Manifest& manifest, std::vector<Part> parts,
                          std::int64_t interval) {
  constexpr std::int64_t longest_interval = std::int64_t{1} << 40;
  if (!candidate_ || candidate_->step != manifest.id.step) return;
  node_.store.fill({std::move(parts)}, {manifest}, [](int) { return true; });
  candidate_->interval = std::clamp(interval, candidate_->interval, longest_interval);
  if (++candidate_->pieces < place_.workers) return;

  const Holds holds{candidate_->step, candidate_->interval};
  backoff_ = 1;
  set_schedule();
  if (!begin_.buddy) {
    tell_leader(holds);
    return;
  }
  transfers_.send(own_pieces(manifest.id), *begin_.buddy, credentials_,
                  std::bind_front(&Session::on_copied, this, holds));
}

// Without its copy, a snapshot still outlasts the workers.
void Session::on_copied(Holds holds, const std::optional<Receipt>& receipt) {
  failed_copies_ = receipt && receipt->problem.empty() ? 0 : failed_copies_ + 1;
  // A single failure is usually the loss of the buddy, which has its own report.
  if (failed_copies_ == 2) {
    node_.warn("copy",
               "snapshots get no copy, so they would be lost with this node: " +
                   (receipt ? printable(receipt->problem)
                            : "cannot reach " + begin_.buddy.value_or(net::Endpoint{}).text()));
  }
  tell_leader(holds);
}

// The pieces stay until the leader answers: it may just have called one of their steps safe.
void Session::raise_floor(std::int64_t step) {
  if (step <= floor_) return;
  floor_ = step;
  if (candidate_ && candidate_->step < floor_) candidate_.reset();
  tell_leader(Floor{step});
}

void Session::on(Floor floor) {
  floor_ = std::max(floor_, floor.step);
  if (candidate_ && candidate_->step < floor_) candidate_.reset();
  node_.store.drop_if(
      [&](const Id& id) { return id > id_of(base_) && id < id_of(floor.step) && !is_last(id); });
  // Others may wait with a step that was left out here.
  if (!candidate_) raise_floor(last_skipped_ + 1);
}

void Session::on(const Safe& safe) {
  const Id id = id_of(safe.step);
  base_ = safe.step;
  floor_ = std::max(floor_, base_ + 1);
  if (candidate_ && candidate_->step <= base_) candidate_.reset();
  node_.interval = safe.interval;
  set_schedule();
  node_.retention.on_whole(id, Clock::now());
  node_.store.set_newest_whole(id);
  node_.store.drop_if([&](const Id& each) { return each < id && !node_.retention.keeps(each); });
  node_.store.end_round();
  if (safe.goes_to_disk && node_.disk) {
    node_.disk->save(own_pieces(id), lifetime_.guard([this, id](const std::string& problem) {
      if (!problem.empty())
        node_.warn("disk", problem + "; snapshots stay in memory, and earlier ones on disk");
      tell_leader(Saved{id, !problem.empty()});
    }));
  }
  if (is_for_stop(safe.step)) end_stop();
}

void Session::watch_candidate() {
  constexpr Duration patience = 5min;
  candidate_watch_.after(patience, [this, step = candidate_.value_or(Candidate{}).step] {
    if (candidate_ && candidate_->step == step && furthest_step() > step + 1) {
      node_.warn("stuck",
                 fmt::format("the snapshot of step {} is still not whole, and holds up later "
                             "ones; every rank must commit every step",
                             step));
    }
    watch_candidate();
  });
}

// On a shared disk, one node's reading of all indexes is enough.
void Session::on(const Sealed& sealed) {
  if (node_.disk) node_.disk->seal(sealed.id, place_.node_rank == 0);
}

void Session::save_and_stop(net::Callback callback) {
  on_stopped_ = std::move(callback);
  const bool are_all_here =
      std::ssize(ranks_) == place_.workers && std::ranges::all_of(ranks_, [](const auto& each) {
        return each.second.link->is_open() || each.second.is_done;
      });
  if (!has_begun_ || is_disbanded_ || !are_all_here) {
    tell_leader(Disband{});
    end_stop();
    return;
  }
  set_stop(Page::hold);
  // By then a rank that missed the hold has made its step visible.
  stop_timer_.after(1ms, [this] { tell_leader(Reached{furthest_step()}); });
  // The rest of the grace is for the program's own handler, and for the disk.
  const Duration patience = node_.config.timeouts.shutdown / 2;
  stop_deadline_.after(patience, [this, patience] {
    node_.warn("stop", fmt::format("the ranks did not save a last step within {}, which is half of "
                                   "--shutdown-timeout",
                                   duration_text(patience)));
    tell_leader(Disband{});
    end_stop();
  });
}

void Session::on(StopAt stop) {
  if (stop_ == Page::hold) set_stop(stop.step);
  end_stop_if_done();
}

void Session::on(Disband /*disband*/) {
  is_disbanded_ = true;
  end_stop();
  // Nearly always the attempt is about to end, with a report of its own.
  slow_start_.after(30s, [this, step = furthest_step()] {
    const auto trains_on = [&](const auto& each) {
      return each.second.link->is_open() && each.second.link->page().step > step + 1;
    };
    if (stop_ == 0 && std::ranges::any_of(ranks_, trains_on))
      node_.warn("broken", "a connection for snapshots broke, so there are none until a restart");
  });
}

// The signal comes first, so that no rank begins another step.
void Session::end_stop() {
  if (!on_stopped_) return;
  stop_timer_.cancel();
  stop_deadline_.cancel();
  std::exchange(on_stopped_, nullptr)();
  release_ranks();
}

void Session::set_stop(std::int64_t value) {
  stop_ = value;
  for (const auto& [number, rank] : ranks_) rank.link->page().stop = value;
}

}  // namespace ddprun::snapshots
