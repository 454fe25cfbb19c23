#include "agent/snapshots/session.hpp"

#include <algorithm>
#include <array>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::snapshots {
namespace {

constexpr const char* invitation_key = "ddprun/snapshots";
constexpr Duration slow_start = 60s;
constexpr const char* other_folder =
    "give another --checkpoint-dir, or empty this one to start from the beginning";

}  // namespace

Session::Session(NodeState& node, protocol::Assignment assignment)
    : node_(node),
      place_(std::move(assignment)),
      transfers_(node.loop, node.store, [this](int rank) { return is_own(rank); }),
      slow_start_(node.loop),
      candidate_watch_(node.loop),
      stop_timer_(node.loop),
      stop_deadline_(node.loop) {
  slow_start_.after(slow_start, [this] { explain_wait(); });
  if (place_.node_rank == 0) {
    leader_.emplace(place_.node_count, node_.disk.has_value());
    join({.secret = random_hex(16)});
  } else {
    node_.outlets.emit(protocol::Lookup{0, invitation_key});
  }
}

void Session::deliver(const protocol::Posting& posting) {
  if (posting.rank != 0 || posting.key != invitation_key || !credentials_.secret.empty()) return;
  try {
    join(std::get<Invitation>(decode(from_hex(posting.value.value_or("")).value_or(""))));
  } catch (const std::exception&) {
    refuse("rank 0 ended without using ddprun.State, which other ranks wait for",
           "create the State on every rank");
  }
}

void Session::join(const Invitation& invitation) {
  credentials_ = {invitation.secret, node_.config.rendezvous.key};
  const auto on_greeted = [this](std::unique_ptr<PeerLink> link, bool is_for_leader) {
    if (!is_for_leader) {
      transfers_.receive(std::move(link));
    } else if (leader_) {
      leader_->admit(std::move(link));
    }
  };
  try {
    if (place_.node_count > 1)
      port_.emplace(node_.loop, node_.config.rendezvous.listen_address(), credentials_, on_greeted);
    if (!leader_) {
      call_leader(invitation.endpoint);
      return;
    }
    auto [near, far] = net::Stream::pair(node_.loop);
    auto own = std::make_unique<PeerLink>(std::move(far));
    own->trust();
    leader_->admit(std::move(own));
    follow(std::make_unique<PeerLink>(std::move(near)));
  } catch (const std::system_error& error) {
    refuse(fmt::format("{} has no socket for snapshots: {}", node_.config.host, error.what()),
           "raise the limit on open files");
  }
  if (!port_) return;
  const Invitation own{{place_.own_address, port_->port()}, invitation.secret};
  node_.outlets.emit(protocol::Posting{0, invitation_key, to_hex(encode(own))});
}

// If node 0 is lost, the attempt ends anyway.
void Session::call_leader(const net::Endpoint& endpoint) {
  call_.emplace(node_.loop, endpoint, credentials_, true,
                [=, this](std::unique_ptr<PeerLink> link) {
                  if (link) {
                    follow(std::move(link));
                  } else {
                    retries_.emplace_back(node_.loop).after(timing::redial, [=, this] {
                      call_leader(endpoint);
                    });
                  }
                });
}

void Session::follow(std::unique_ptr<PeerLink> link) {
  leader_link_ = std::move(link);
  leader_link_->trust();
  const auto obey = [this](const auto& order) {
    if constexpr (requires { this->on(order); }) this->on(order);
  };
  leader_link_->read(
      {[obey](const Message& message) { std::visit(obey, message); }, [this] { on(Disband{}); }});
  if (!node_.disk) {
    send_inventory({});
    return;
  }
  // A restart that has its snapshot in memory does not wait long for a sick disk.
  const Duration patience =
      node_.retention.newest() ? timing::blocked_output : 3 * timing::file_system;
  node_.disk->survey(place_.run, patience, lifetime_.guard([this](DiskWorker::Survey survey) {
    send_inventory(std::move(survey));
  }));
}

void Session::send_inventory(DiskWorker::Survey survey) {
  if (survey.is_taken) {
    refuse(fmt::format("another job is using {}", node_.config.checkpoint_dir),
           "give each job its own --checkpoint-dir, or stop the other; `ddprun ps` lists jobs");
    return;
  }
  if (!survey.problem.empty() && place_.attempt == 0) {
    refuse(fmt::format("on {}, {}", node_.config.host, survey.problem),
           "give --checkpoint-dir a folder that every node can write");
    return;
  }
  Inventory inventory{.node_rank = place_.node_rank,
                      .first_rank = place_.first_rank,
                      .workers = place_.workers,
                      .host = node_.config.host,
                      .endpoint = {place_.own_address, port_ ? port_->port() : 0},
                      .holdings = node_.store.holdings(),
                      .disk_problem = std::move(survey.problem),
                      .distrusted = node_.retention.distrusted(),
                      .interval = node_.interval,
                      .reached = node_.reached};
  for (const auto& [id, at] : node_.visited_at) inventory.visits.push_back({id, Clock::now() - at});
  std::ranges::move(survey.holdings, std::back_inserter(inventory.holdings));
  tell_leader(inventory);
}

void Session::explain_wait() {
  std::vector<int> absent;
  for (int rank = place_.first_rank; is_own(rank); ++rank) {
    if (!ranks_.contains(rank)) absent.push_back(rank);
  }
  std::string who = absent.empty() ? "" : rank_list(absent);
  if (leader_ && !leader_->leader().absent().empty())
    who = rank_list(leader_->leader().absent(), "node");
  if (!leader_link_) who = "node 0";
  if (who.empty()) return;
  node_.warn("absent", fmt::format("snapshots still wait for {}: every rank must create "
                                   "ddprun.State, and the nodes must reach each other's ports",
                                   who));
}

void Session::refuse(const std::string& problem, const std::string& advice) {
  node_.is_refused = true;
  node_.outlets.emit(lifecycle::Abandoned{
      spawn_cause(exit_code::usage, node_.config.host, problem, advice), true});
}

void Session::admit(UniqueFd socket) {
  links_.emplace_back(node_.loop, std::move(socket),
                      RankLink::Handlers{std::bind_front(&Session::on_message, this),
                                         std::bind_front(&Session::on_closed, this)});
}

void Session::on_closed(const RankLink& link) {
  const auto rank = std::ranges::find(ranks_, &link, [](auto& each) { return each.second.link; });
  if (on_stopped_ && (rank == ranks_.end() || !rank->second.is_done)) tell_leader(Disband{});
}

void Session::on_message(RankLink& link, with_rank::Message message) {
  if (auto* const hello = std::get_if<with_rank::Hello>(&message)) {
    on_hello(link, std::move(*hello));
    return;
  }
  const auto sender = std::ranges::find(ranks_, &link, [](auto& each) { return each.second.link; });
  if (sender == ranks_.end() || !has_begun_) return;
  std::visit(
      [&](auto& request) {
        if constexpr (requires { on(0, sender->second, request); })
          on(sender->first, sender->second, request);
      },
      message);
}

void Session::on_hello(RankLink& link, with_rank::Hello hello) {
  if (!is_own(hello.rank)) {
    link.start({.refusal = fmt::format("RANK is {}, which is not on this node", hello.rank)});
  } else if (!ranks_.try_emplace(hello.rank, Rank{&link, std::move(hello.origin)}).second) {
    link.start({.refusal = fmt::format(
                    "rank {} already has a State; give one State all that is to be saved, and run "
                    "each training program as a job of its own",
                    hello.rank)});
  } else if (has_begun_) {
    start(hello.rank);
  }
}

void Session::start(int rank) {
  const Rank& own = ranks_.at(rank);
  with_rank::Start answer{.defers_sigterm = node_.config.slurm.signals_everyone};
  const Piece* const piece =
      begin_.resumed ? node_.store.find(*begin_.resumed, rank % begin_.world_size) : nullptr;
  if (begin_.resumed) {
    answer.step = begin_.resumed->step;
    answer.world_size = begin_.world_size;
  }
  if (piece != nullptr && piece->manifest.origin.program != own.origin.program) {
    refuse(fmt::format("the snapshot in {} is of {}, not of {}", node_.config.checkpoint_dir,
                       piece->manifest.origin.program, own.origin.program),
           other_folder);
    return;
  }
  if (piece != nullptr && rank == 0 && piece->manifest.origin.arguments != own.origin.arguments) {
    node_.warn("arguments",
               fmt::format("the arguments have changed since the snapshot: they were "
                           "'{}', and are '{}'",
                           printable(ddprun::join(piece->manifest.origin.arguments, " ")),
                           printable(ddprun::join(own.origin.arguments, " "))));
  }
  own.link->page().step = begin_.generation.step;
  set_schedule();
  set_stop(stop_);
  own.link->start(answer);
}

void Session::on(int /*number*/, Rank& rank, with_rank::Read read) {
  rank.link->take_back();
  rank.wanted = read.rank;
  if (!begin_.resumed || node_.store.find(*begin_.resumed, read.rank) != nullptr) {
    lend_piece(rank);
  } else {
    tell_leader(Need{read.rank});
  }
}

void Session::lend_piece(Rank& rank) const {
  const int wanted = std::exchange(rank.wanted, std::nullopt).value_or(0);
  RankLink::Loan loan;
  if (const Piece* const piece = node_.store.find(begin_.resumed.value_or(Id{}), wanted)) {
    for (const PartPointer& part : piece->parts) {
      loan.buffers.push_back(part->buffer);
      loan.sizes.push_back(part->name.size);
    }
  }
  rank.link->lend(std::move(loan.buffers), std::move(loan.sizes));
}

void Session::on(Arrived arrived) {
  for (auto& [number, rank] : ranks_) {
    if (rank.wanted == arrived.rank) lend_piece(rank);
  }
}

void Session::on(int number, Rank& /*rank*/, const with_rank::Refuse& refusal) {
  refuse(fmt::format("rank {} cannot resume from the snapshot of step {}: {}", number,
                     begin_.generation.step, printable(refusal.why)),
         node_.disk ? other_folder : "have every attempt build the same model");
}

void Session::on(const SendPiece& order) {
  if (const Piece* const piece = node_.store.find(order.id, order.rank)) {
    deliver_piece(order, *piece);
    return;
  }
  const auto on_loaded = [this, order](const std::string& problem) {
    if (const Piece* const piece = node_.store.find(order.id, order.rank)) {
      deliver_piece(order, *piece);
    } else {
      tell_leader(Sent{order.id, order.rank, order.to, problem});
    }
  };
  if (node_.disk) {
    node_.disk->load(order.id, order.rank, node_.store, is_own(order.rank),
                     lifetime_.guard(on_loaded));
  } else {
    on_loaded("it had to make room in memory");
  }
}

// A broken connection says nothing against the snapshot: if the other node is lost, the next
// attempt will want it.
void Session::deliver_piece(const SendPiece& order, const Piece& piece) {
  if (order.to == place_.node_rank) {
    tell_leader(Sent{order.id, order.rank, order.to});
    return;
  }
  transfers_.send({piece}, order.endpoint, credentials_, [=, this](std::optional<Receipt> receipt) {
    if (receipt) {
      tell_leader(Sent{order.id, order.rank, order.to, std::move(receipt->problem)});
    } else {
      retries_.emplace_back(node_.loop).after(timing::redial, [=, this] { on(order); });
    }
  });
}

void Session::on(const Begin& begin) {
  if (is_disbanded_) return;
  if (!begin.refusal.empty()) {
    refuse(begin.refusal,
           fmt::format("run on the nodes that wrote {}, or copy their folders together; to start "
                       "from the beginning, empty it",
                       node_.disk ? node_.config.checkpoint_dir : "it"));
    return;
  }
  has_begun_ = true;
  begin_ = begin;
  base_ = begin.generation.step;
  floor_ = base_ + 1;
  node_.interval = begin.interval;
  node_.retention.on_resume(begin.resumed);
  if (begin.resumed) node_.visited_at[*begin.resumed] = Clock::now();
  node_.store.set_newest_whole(begin.resumed.value_or(Id{}));
  node_.store.drop_if([&](const Id& id) {
    // One that gave way stays until there is a new one, in case it was not at fault.
    return id.generation < begin.generation.generation && !node_.retention.keeps(id) &&
           !(begin.gave_way && id > begin.resumed);
  });
  announce(begin);
  watch_candidate();
  if (begin.resumed) secure(*begin.resumed);
  for (const auto& [rank, unused] : ranks_) start(rank);
}

// The loss of a node has left some pieces with no copy, and the next loss may come soon.
void Session::secure(const Id& resumed) {
  if (begin_.world_size != place_.world_size) {
    node_.interval = 1;
  } else if (begin_.buddy && begin_.source == Begin::Source::copy) {
    std::vector<Piece> pieces = node_.store.pieces_of(resumed);
    std::erase_if(pieces, [this](const Piece& piece) { return !is_own(piece.manifest.rank); });
    transfers_.send(std::move(pieces), *begin_.buddy, credentials_, [](const auto&) {});
  }
}

void Session::announce(const Begin& begin) const {
  if (!begin.damage.empty()) node_.tell_job("warning: " + begin.damage);
  if (begin.lost_some)
    node_.tell_job("warning: no snapshot has every rank's part, so training starts at step 0");
  if (!begin.resumed) return;
  if (leader_) {
    node_.outlets.emit(lifecycle::Observed{protocol::Notice{job_event::Resumed{
        begin.resumed->step, static_cast<job_event::Resumed::Source>(begin.source), begin.reached,
        begin.age}}});
  }
  const std::array<std::string, 3> sources{"memory", "a copy on another node",
                                           node_.config.checkpoint_dir};
  node_.tell_job(
      fmt::format("resuming at step {}, from {}{}{}", begin.resumed->step,
                  sources.at(static_cast<std::size_t>(begin.source)),
                  begin.world_size == place_.world_size
                      ? ""
                      : fmt::format(", with {} in place of {}", counted(place_.world_size, "rank"),
                                    begin.world_size),
                  begin.gave_way ? "; a later snapshot led to the same failure again" : ""));
}

}  // namespace ddprun::snapshots
