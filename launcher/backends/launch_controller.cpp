#include "launcher/backends/launch_controller.hpp"

#include <algorithm>
#include <csignal>
#include <map>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "rendezvous/analysis/causes.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {

controller::Actions LaunchController::start() { return advance(); }

controller::Actions LaunchController::on_ready(int node) {
  nodes_.at(node).stage = Stage::ready;
  return advance();
}

controller::Actions LaunchController::on_server(int node, launcher_link::Server server) {
  server_ = std::move(server);
  server_node_ = node;
  // Only an agent that has voted can have been elected. Those that have joined find it themselves.
  if (nodes_.at(node).has_voted) has_server_moved_ = true;
  for (int each = 0; each < std::ssize(nodes_) && nodes_[node].has_voted; ++each) {
    if (nodes_[each].stage == Stage::ordered && !nodes_[each].has_voted)
      actions_.emplace_back(controller::Tell{each, *server_});
  }
  return advance();
}

void LaunchController::on_voting(int node, const launcher_link::Voting& voting) {
  nodes_.at(node).voter = voting.id;
  nodes_[node].has_voted = true;
  electorate_ = std::max(electorate_, voting.electorate);
}

controller::Actions LaunchController::on_seen_to_end(int node, const std::string& id) {
  if (id.empty() || id == nodes_.at(node).voter) give_word(node);
  return advance();
}

// Lets the other voters count without this node's agent. After the job's verdict, that would only
// let a node that has missed it run the job again.
void LaunchController::give_word(int node) {
  const launcher_link::Gone word{std::exchange(nodes_.at(node).voter, {}), electorate_};
  if (word.id.empty() || (best_ && best_->is_shared)) return;
  for (int each = 0; each < std::ssize(nodes_); ++each) {
    if (each != node && nodes_[each].stage == Stage::ordered && nodes_[each].has_voted)
      actions_.emplace_back(controller::Tell{each, word});
  }
}

controller::Actions LaunchController::on_started(int node, int world_size) {
  world_size_ = std::max(world_size_, world_size);
  // News that has waited out the pause does not show that the job has got over it.
  if (beats_ > paused_at_ + 2) fatal_pause_.reset();
  nodes_.at(node).has_started = true;
  nodes_[node].is_missed = false;
  if (node_list_.detaches && stop_signal_ == 0 && std::ranges::all_of(nodes_, &Node::has_started)) {
    for (int each = 0; each < std::ssize(nodes_); ++each) dismiss(each);
    given_exit_code_ = 0;
  }
  return advance();
}

controller::Actions LaunchController::on_ended(int node, launcher_link::Ended ended) {
  // A worker can fail on one node before another has started its own.
  if (node_list_.detaches && !nodes_.at(node).has_started && ended.verdict.nodes > 0 &&
      std::ranges::any_of(nodes_, &Node::has_started)) {
    nodes_[node].stage = Stage::ended;
    return on_started(node, ended.verdict.ranks);
  }
  nodes_.at(node).stage = Stage::ended;
  const Verdict& verdict = ended.verdict;
  if (!ended.is_shared) give_word(node);
  if (ended.is_drained) {
    drained_ = verdict;
    return advance();
  }
  if (verdict.nodes == 0 && !verdict.succeeded() && world_size_ > 0 && can_do_without(node)) {
    actions_.emplace_back(controller::Say{fmt::format(
        "the job goes on without {}: {}", node_list_.hosts[node], verdict.causes.front().summary)});
    return advance();
  }
  // A node that reached its verdict without the server may itself be the one that was cut off, so
  // that verdict does not stop the other nodes.
  const bool ends_all = !verdict.succeeded() && (ended.is_shared || verdict.nodes == 0);
  const auto weight = [](const launcher_link::Ended& each) {
    return std::pair(each.is_shared, !each.verdict.succeeded());
  };
  const bool is_better = !best_ || weight(ended) > weight(*best_);
  if (ends_all && is_better) abort_all(verdict.causes.front());
  // A node that is being restarted would wait for a server that has already exited.
  if (node_list_.least_nodes && is_better && ended.is_shared && verdict.succeeded())
    abort_all(rendezvous_cause("the job has ended", ""), true);
  if (is_better) best_ = std::move(ended);
  return advance();
}

controller::Actions LaunchController::on_gone(int node, const Departure& departure) {
  leave(node, departure);
  return advance();
}

void LaunchController::leave(int node, const Departure& departure) {
  constexpr int most_refusals = 4;
  const Stage stage = nodes_.at(node).stage;
  dismiss(node);
  if (departure.was_turned_away && stage == Stage::opening &&
      nodes_[node].refusals++ < most_refusals) {
    opening_limit_ = most_at_one_server;
    nodes_[node].stage = Stage::unopened;
    return;
  }
  given_exit_code_ = departure.exit_code;
  if (stage == Stage::ended || node_list_.is_self_directed) return;
  if (can_do_without(node)) {
    do_without(node, departure.how);
    return;
  }
  if (best_ && best_->is_shared && stage < Stage::ordered) return;
  if (best_ && best_->is_shared) say_what_is_missing(node, departure.how);

  Cause cause = lost_launcher_cause(node, node_list_.hosts[node], departure.how);
  if (stage != Stage::ordered) {
    cause.kind = CauseKind::spawn;
    cause.headline = cause.summary =
        fmt::format("cannot start {}: {}", node_name(node, node_list_.hosts[node]), departure.how);
  }
  if (!departure.advice.empty() || stage != Stage::ordered) cause.advice = departure.advice;
  if (stage == Stage::ordered && departure.advice.empty() && !node_list_.how_to_recover.empty()) {
    cause.advice = "the job may still be running; " + node_list_.how_to_recover;
  }
  own_causes_.push_back(cause);
  abort_all(cause);
}

bool LaunchController::can_do_without(int node) const {
  const bool is_ending = stop_signal_ != 0 || !own_causes_.empty() || (best_ && best_->is_shared);
  if (!node_list_.least_nodes || is_ending || node_list_.detaches) return false;
  if (world_size_ > 0) return std::ranges::count(nodes_, Stage::ordered, &Node::stage) > 0;
  if (node_list_.needs_server && node == 0) return false;
  const auto is_left = [&](const Node& each) { return &each != &nodes_[node] && !each.is_missed; };
  return node_list_.reopens && std::ranges::count_if(nodes_, is_left) >= node_list_.least_nodes;
}

void LaunchController::do_without(int node, const std::string& why) {
  constexpr int longest_pause = 15;
  Node& state = nodes_[node];
  if (!std::exchange(state.is_missed, true)) {
    actions_.emplace_back(controller::Say{
        fmt::format("no connection to {}: {}{}", node_list_.hosts[node], why,
                    node_list_.reopens ? "; ddprun goes on trying to start it" : "")});
  }
  if (!node_list_.reopens) return;
  state.stage = Stage::unopened;
  state.silent_beats = 0;
  state.reopen_at = beats_ + std::min(++state.losses, longest_pause);
  // The others may be waiting to hear whether the server has ended, which only a login can tell.
  if (node == server_node_ && !state.voter.empty() && state.has_voted) state.reopen_at = beats_;
  state.has_voted = false;
}

void LaunchController::say_what_is_missing(int node, const std::string& how) {
  actions_.emplace_back(controller::Say{
      fmt::format("gave up on {} ({}), so its last output is missing{}{}",
                  node_name(node, node_list_.hosts[node]), how,
                  node_list_.how_to_recover.empty() ? "" : "; ", node_list_.how_to_recover)});
}

// After a failure the silent node is most likely its cause, and is not waited for.
Duration LaunchController::silence_limit() const {
  const Duration brief = 3 * launcher_link::heartbeat_interval;
  const bool is_stopped = own_causes_.empty() && best_ && best_->verdict.stopped();
  if ((has_failed() && !is_stopped) ||
      (node_list_.least_nodes && best_ && best_->is_shared && best_->verdict.succeeded()))
    return brief;
  const bool is_ending = stop_signal_ != 0 || (best_ && best_->is_shared);
  return node_list_.outlasts_silence && !is_ending ? Duration::max()
                                                   : std::max(brief, node_list_.node_timeout);
}

void LaunchController::dismiss(int node) {
  if (std::exchange(nodes_[node].stage, Stage::gone) != Stage::gone) {
    actions_.emplace_back(controller::HangUp{node});
  }
}

void LaunchController::abort_all(const Cause& cause, bool unless_started) {
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    if (nodes_[node].stage < Stage::ordered) {
      dismiss(node);
    } else if (nodes_[node].stage != Stage::gone) {
      actions_.emplace_back(controller::Tell{node, launcher_link::Abort{cause, unless_started}});
    }
  }
}

controller::Actions LaunchController::on_stop(int signal) {
  // The second Ctrl-C kills the workers, and the third gives up on nodes that do not answer.
  constexpr int last_interrupt = 3;
  if (stop_signal_ == 0) stop_signal_ = signal;
  const bool gives_up = signal == SIGINT && ++interrupts_ >= last_interrupt;
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    if (gives_up && nodes_[node].stage == Stage::ordered) say_what_is_missing(node, "as asked");
    if (gives_up || nodes_[node].stage < Stage::ordered) {
      dismiss(node);
    } else if (nodes_[node].stage != Stage::gone) {
      actions_.emplace_back(controller::Tell{node, launcher_link::Signal{signal}});
    }
  }
  return advance();
}

controller::Actions LaunchController::on_user_signal(int signal) {
  const auto running = std::ranges::find(nodes_, Stage::ordered, &Node::stage);
  if (running == nodes_.end()) return {};
  return {
      controller::Tell{static_cast<int>(running - nodes_.begin()), launcher_link::Signal{signal}}};
}

controller::Actions LaunchController::on_heartbeat() {
  if (node_list_.is_self_directed) return {};
  const Duration limit = silence_limit();
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    Node& state = nodes_[node];
    if (state.stage < Stage::ready || state.stage == Stage::gone) continue;
    actions_.emplace_back(controller::Tell{node, launcher_link::Heartbeat{}});
    if (state.stage == Stage::ready) continue;
    if (state.silent_beats++ * launcher_link::heartbeat_interval >= limit) {
      leave(node, {"it was silent for " + duration_text(limit)});
    }
  }
  constexpr int beats_between_reminders = 15;
  if (beats_++ % beats_between_reminders == 0) say_who_is_missing();
  return advance();
}

void LaunchController::note_pause(Duration pause) {
  if (has_failed() || pause < silence_limit()) return;
  fatal_pause_ = pause;
  paused_at_ = beats_;
}

void LaunchController::say_who_is_missing() {
  std::vector<std::string> hosts;
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    if (nodes_[node].stage == Stage::opening && !nodes_[node].is_missed)
      hosts.push_back(node_list_.hosts[node]);
  }
  if (!hosts.empty())
    actions_.emplace_back(controller::Say{"waiting to reach " + join(hosts, ", ")});
}

void LaunchController::give_order(int node) {
  nodes_[node].stage = Stage::ordered;
  actions_.emplace_back(controller::GiveOrder{
      node, node_list_.needs_server ? server_ : std::nullopt, nodes_[node].voter});
  // An endpoint or a port that the user has named would win over the order.
  if (has_server_moved_ && server_) actions_.emplace_back(controller::Tell{node, *server_});
}

controller::Actions LaunchController::advance() {
  const bool is_deserted =
      world_size_ > 0 && std::ranges::count(nodes_, Stage::ordered, &Node::stage) == 0;
  int opening = 0;
  std::map<std::string_view, int> opening_at;
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    if (nodes_[node].stage != Stage::opening) continue;
    ++opening;
    ++opening_at[node_list_.hosts[node]];
  }
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    Stage& stage = nodes_[node].stage;
    if (is_deserted && stage < Stage::ordered) dismiss(node);
    if (stage == Stage::unopened && beats_ >= nodes_[node].reopen_at && opening < opening_limit_ &&
        opening_at[node_list_.hosts[node]]++ < most_at_one_server) {
      ++opening;
      stage = node_list_.is_self_directed ? Stage::ordered : Stage::opening;
      actions_.emplace_back(controller::Open{node});
    } else if (stage == Stage::ready && (node == 0 || server_ || !node_list_.needs_server)) {
      give_order(node);
    }
  }

  const bool all_gone = std::ranges::count(nodes_, Stage::gone, &Node::stage) == std::ssize(nodes_);
  if (all_gone && !std::exchange(is_concluded_, true)) {
    const std::optional<Verdict> verdict =
        given_exit_code_ ? std::nullopt : std::optional(final_verdict());
    actions_.emplace_back(controller::Conclude{
        verdict, verdict ? verdict->exit_code() : given_exit_code_.value_or(0)});
  }
  return std::exchange(actions_, {});
}

Verdict LaunchController::final_verdict() const {
  const Verdict unheard{.elapsed = beats_ * launcher_link::heartbeat_interval,
                        .nodes = world_size_ > 0 ? static_cast<int>(nodes_.size()) : 0,
                        .ranks = world_size_};
  Verdict verdict = best_ ? best_->verdict : drained_.value_or(unheard);
  const bool is_shared = best_ && best_->is_shared;
  if (!is_shared && !own_causes_.empty()) verdict.causes = {own_causes_.front()};
  if (fatal_pause_ && !verdict.succeeded() && is_lost_launcher(verdict.causes.front()))
    verdict.causes.front() = suspended_launcher_cause(node_list_.launcher_host, *fatal_pause_);
  // The nodes know only that they were told to stop, and not by whom.
  const bool is_our_stop = verdict.stopped() || (!best_ && own_causes_.empty());
  if (stop_signal_ != 0 && is_our_stop) {
    verdict.causes = {stop_cause({.signal = stop_signal_, .host = node_list_.launcher_host})};
  }
  return verdict;
}

}  // namespace ddprun
