// Jobs that may restart, under any number of faults. simulation_test.cpp sees to the blame.

#include <algorithm>
#include <csignal>
#include <map>
#include <set>

#include <fmt/core.h>

#include "catch.hpp"
#include "launcher/render/event_text.hpp"
#include "launcher/render/node_event_text.hpp"
#include "launcher/render/verdict_text.hpp"
#include "rendezvous/base/overloaded.hpp"
#include "seeds.hpp"
#include "simulation/wiring.hpp"

namespace ddprun::test {
namespace {

using namespace lifecycle;

struct Storm {
  int hosts = 0;
  protocol::NodeRange nodes;
  int max_restarts = 0;
  bool stands_alone = false;
  bool has_fixed_ranks = false;
  // Its budget is ample, and whatever it loses comes back. It has to succeed.
  bool is_survivable = false;
  Duration node_timeout{};
  Duration longest_delay{};
  // The embedded server's node is killed and cut off like any other, and the network splits.
  bool has_takeovers = false;
  bool has_launcher = false;
  bool has_scheduler = false;
};

Storm make_storm(Dice& dice, bool has_takeovers, bool has_scheduler) {
  // A scheduler's word decides only a tie.
  Storm storm{.hosts = has_scheduler ? dice.pick({2, 4}) : dice.between(2, has_takeovers ? 10 : 6),
              .stands_alone = !has_takeovers && dice.one_in(2),
              .is_survivable = !dice.one_in(3),
              .node_timeout = dice.pick({8s, 40s}),
              .longest_delay = dice.pick<Duration>({200us, 5ms, 60ms})};
  storm.nodes.max = dice.between(2, storm.hosts);
  storm.nodes.min = dice.one_in(3) ? storm.nodes.max : dice.between(1, storm.nodes.max);
  const bool is_elastic = storm.nodes.min < storm.nodes.max;
  storm.max_restarts = storm.is_survivable ? 1000 : dice.between(is_elastic ? 0 : 1, 6);
  storm.has_fixed_ranks = !is_elastic && storm.hosts == storm.nodes.max && dice.one_in(2);
  storm.has_takeovers = has_takeovers;
  storm.has_launcher = has_takeovers && !has_scheduler && dice.one_in(2);
  storm.has_scheduler = has_scheduler;
  return storm;
}

class Chaos {
 public:
  static constexpr Duration stormy_time = 90s;

  Chaos(int seed, bool has_takeovers, bool has_scheduler = false)
      : dice_(seed),
        storm_(make_storm(dice_, has_takeovers, has_scheduler)),
        hosts_(storm_.hosts),
        wiring_({std::vector(storm_.hosts, SkewedClock{5h}), storm_.longest_delay,
                 storm_.stands_alone, has_takeovers, storm_.has_launcher, storm_.has_scheduler},
                timeline_, dice_, [this](int node, Action& action) { perform(node, action); }) {}

  void run() {
    for (int node = 0; node < storm_.hosts; ++node) start_agent(node);
    for (int faults = dice_.between(1, 30); faults > 0; --faults)
      timeline_.at(dice_.between(2s, stormy_time), [this] { strike(dice_.below(storm_.hosts)); });
    while ((wiring_.running() > 0 || timeline_.now() < stormy_time) && timeline_.now() < 1h &&
           timeline_.advance()) {
    }
    expect(wiring_.running() == 0, "every agent ends");
    expect(std::ranges::none_of(hosts_, &Host::has_workers), "no worker is left");
    expect(!storm_.is_survivable || (verdict_ && verdict_->succeeded()), "the job succeeds");
  }

  int restarts() const { return std::max(static_cast<int>(attempts_.size()) - 1, 0); }
  int resizes() const { return resizes_; }
  int takeovers() const { return takeovers_; }
  int drains() const { return drains_; }

 private:
  struct Host {
    protocol::Assignment assignment;
    bool has_workers = false;
    bool is_ending = false;
    Finding finding = Finding::running;
    int starts = 0;
    Duration cut_until = -1h;
    Duration assigned_at{};
  };

  // The server that began the latest attempt.
  struct Reign {
    int term = 0;
    int attempt = -1;
    int node = 0;
    int agent = 0;
  };

  bool has_ended(const Reign& reign) {
    return !wiring_.is_running(reign.node) || agents_on_[reign.node] != reign.agent;
  }

  void expect(bool holds, std::string_view rule) const {
    if (!holds) FAIL("broken at " << timeline_.now() / 1ms << " ms: " << rule << "\n" << diary_);
  }

  void note(int node, std::string_view what) {
    diary_ += fmt::format("{:>7} gpu{}: {}\n", timeline_.now() / 1ms, node, what);
  }

  void start_agent(int node) {
    if (wiring_.is_running(node) || verdict_) return;
    // A replacement that no node of the job can reach has no way to know that there is one.
    if (storm_.has_takeovers && !storm_.has_launcher && node == 0 && !attempts_.empty() &&
        timeline_.now() < calm_from_) {
      timeline_.at(calm_from_, [this] { start_agent(0); });
      return;
    }
    // Until it has joined, it is no survivor that could carry the job on.
    if (storm_.has_takeovers && (node == 0 || storm_.has_scheduler))
      joined_by_ = timeline_.now() + 5s;
    note(node, fmt::format("starts, for {}:{} nodes and {} server", storm_.nodes.min,
                           storm_.nodes.max, storm_.stands_alone ? "a standalone" : "an embedded"));
    ++agents_on_[node];
    wiring_.start_agent(
        node, {.token = fmt::format("token{}", ++agents_),
               .host = fmt::format("gpu{}", node),
               .terms = {.nodes = storm_.nodes,
                         .policy = {storm_.max_restarts},
                         .timeouts = {.join = 200s, .last_call = 3s, .node = storm_.node_timeout}},
               .node_rank = storm_.has_fixed_ranks ? std::optional(node) : std::nullopt,
               .workers = 1 + node % 2});
  }

  void replace_agent(int node) {
    const bool hosts_server = node == 0 && !storm_.stands_alone && !storm_.has_takeovers;
    if (!hosts_server && (storm_.is_survivable || !dice_.one_in(3)))
      timeline_.after(dice_.between(0s, dice_.pick({1s, 20s})), [=, this] { start_agent(node); });
  }

  void strike(int node) {
    if (timeline_.now() > stormy_time || !wiring_.is_running(node)) return;
    if (storm_.has_takeovers) {
      strike_anywhere(node);
      return;
    }
    const bool is_vital = node == 0 && !storm_.stands_alone;
    const int fault = dice_.below(storm_.is_survivable ? 10 : 11);
    if (fault < 3) {
      note(node, "a worker crashes");
      fail(node, Finding::crashed);
    } else if (fault < 5 && (!storm_.is_survivable || (!is_vital && others_remember(node)))) {
      note(node, "is killed");
      hosts_[node].has_workers = false;
      wiring_.kill_agent(node);
      replace_agent(node);
    } else if (fault < 7 && hosts_[node].cut_until < timeline_.now()) {
      const Duration length = dice_.between(100ms, dice_.pick({3s, 50s}));
      note(node, fmt::format("is cut off for {} ms", length / 1ms));
      wiring_.cut(node, length);
      for (int each = 0; each < storm_.hosts; ++each) {
        if (each == node || is_vital) excuse(each, length);
      }
    } else if (fault < 9 && !is_vital) {
      note(node, "is reset");
      wiring_.reset(node);
    } else if (fault == 9 && storm_.stands_alone) {
      const Duration away = dice_.between(0s, dice_.pick({1s, 20s}));
      note(node, fmt::format("the server is away for {} ms", away / 1ms));
      wiring_.restart_server(away);
    } else if (fault == 10) {
      note(node, "is asked to stop");
      wiring_.tell(node, 0s, StopSignal{SIGTERM});
    }
  }

  // No job outlives the loss of most of its voters at once, so a storm that the job has to survive
  // lets it mend between such blows.
  void strike_anywhere(int node) {
    const Duration now = timeline_.now();
    if (const int server = server_node(); server >= 0 && dice_.one_in(2)) node = server;
    if (attempts_.empty() || now < joined_by_) return;
    const bool is_whole = wiring_.running() == storm_.hosts && now > calm_from_ + 10s;
    const bool may_lose = is_whole || !storm_.is_survivable;
    const int fault = dice_.below(storm_.is_survivable ? 10 : 11);
    if (fault < 1) {
      note(node, "a worker crashes");
      fail(node, Finding::crashed);
    } else if (fault < 4 && may_lose) {
      note(node, "is killed");
      hosts_[node].has_workers = false;
      wiring_.kill_agent(node);
      replace_agent(node);
    } else if (fault < 5 && may_lose && storm_.nodes.min < storm_.nodes.max) {
      note(node, "is drained");
      calm_from_ = std::max(calm_from_, now + 40s);
      wiring_.tell(node, 0s, StopSignal{SIGTERM, true});
    } else if (fault >= 5 && fault < 8) {
      split(node);
    } else if (fault >= 8 && fault < 10 && !wiring_.hosts_server(node)) {
      note(node, "is reset");
      wiring_.reset(node);
    } else if (fault == 10 && dice_.one_in(3)) {
      note(node, "is asked to stop");
      wiring_.tell(node, 0s, StopSignal{SIGTERM});
    }
  }

  void split(int node) {
    const Duration length = dice_.between(100ms, dice_.pick({3s, 60s}));
    std::set<int> side{node};
    for (int each = 0; each < storm_.hosts; ++each) {
      if (dice_.one_in(3)) side.insert(each);
    }
    for (const int each : side) note(each, fmt::format("is split off for {} ms", length / 1ms));
    calm_from_ = std::max(calm_from_, timeline_.now() + length + 3s);
    splits_.emplace_back(side, timeline_.now() + length);
    wiring_.partition(std::move(side), length);
  }

  bool are_split(const Host& one, const Host& other) const {
    const auto node_of = [this](const Host& host) {
      return static_cast<int>(&host - hosts_.data());
    };
    return std::ranges::any_of(splits_, [&](const auto& each) {
      return timeline_.now() < each.second &&
             each.first.contains(node_of(one)) != each.first.contains(node_of(other));
    });
  }

  int server_node() const {
    for (int node = 0; node < storm_.hosts; ++node) {
      if (wiring_.hosts_server(node)) return node;
    }
    return -1;
  }

  // Servers take turns: once one has begun an attempt, no earlier server begins another.
  void check_succession(int node) {
    const protocol::Assignment& given = hosts_[node].assignment;
    if (!given.server_node || given.server_node->host != fmt::format("gpu{}", node)) return;
    Reign& latest = reigns_[given.run];
    const int term = terms_[{node, given.run}];
    expect(term >= latest.term, "a server that was replaced begins no attempt");
    expect(given.attempt > latest.attempt || has_forgotten_, "attempts count on across servers");
    latest = {term, given.attempt, node, agents_on_[node]};
  }

  // A half that cannot hear the other must notice, and its workers then have their grace.
  void check_overlap(const Host& host) {
    for (const Host& other : hosts_) {
      if (!other.has_workers || other.is_ending || is_same_attempt(host, other) ||
          other.assignment.run != host.assignment.run || other.assigned_at < host.assigned_at)
        continue;
      expect(timeline_.now() < other.assigned_at + storm_.node_timeout + 10s,
             "two halves never both go on");
    }
  }

  // A job that every node has forgotten is a new job.
  bool others_remember(int node) const {
    return std::ranges::any_of(hosts_, [&](const Host& each) {
      return &each != &hosts_[node] && each.has_workers && each.cut_until < timeline_.now();
    });
  }

  void excuse(int node, Duration length) {
    hosts_[node].cut_until = std::max(hosts_[node].cut_until, timeline_.now() + length);
  }

  // The moments between two attempts are short, and would seldom be hit by chance.
  void perhaps_strike_soon() {
    if (!dice_.one_in(12) || attempts_.empty()) return;
    timeline_.after(dice_.between(0s, 4 * storm_.longest_delay),
                    [this] { strike(dice_.below(storm_.hosts)); });
  }

  void fail(int node, Finding finding) {
    Host& host = hosts_[node];
    if (!host.has_workers || host.is_ending || host.finding != Finding::running) return;
    host.finding = finding;
    wiring_.tell(node, 0s, WorkerFailed{});
  }

  void start_workers(int node) {
    Host& host = hosts_[node];
    const protocol::Assignment& given = host.assignment;
    note(node, fmt::format("runs attempt {} as node {} of {}", given.attempt, given.node_rank,
                           given.node_count));
    for (const Host& other : hosts_) {
      const bool is_connected = timeline_.now() > std::max(other.cut_until, calm_from_) + 4s;
      const bool is_of_ended_job = other.is_ending && other.assignment.run != given.run;
      expect(!other.has_workers || !is_connected || is_of_ended_job || is_same_attempt(host, other),
             "connected nodes never run two attempts");
    }
    expect(given.node_count >= storm_.nodes.min && given.node_count <= storm_.nodes.max,
           "the size is in range");
    expect(given.restarts <= storm_.max_restarts, "the budget holds");
    expect(!storm_.has_fixed_ranks || given.node_rank == node, "a fixed rank stays");
    std::vector<protocol::Assignment>& peers = attempts_[attempt_of(host)];
    for (const protocol::Assignment& peer : peers) {
      expect(peer.first_rank + peer.workers <= given.first_rank ||
                 given.first_rank + given.workers <= peer.first_rank,
             "no rank is repeated");
      expect(peer.restarts == given.restarts && peer.world_size == given.world_size,
             "all nodes count alike");
    }
    peers.push_back(given);
    if (std::exchange(size_, given.node_count) != given.node_count && given.attempt > 0) ++resizes_;
    host.has_workers = true;
    host.is_ending = false;
    host.finding = Finding::running;
    work_on(node, ++host.starts);
  }

  // A server that has forgotten a job may give out a number again.
  using AttemptId = std::tuple<std::string, int, std::string, int>;
  static AttemptId attempt_of(const Host& host) {
    const protocol::Assignment& given = host.assignment;
    return {given.run, given.attempt, given.master_address, given.master_port};
  }

  static bool is_same_attempt(const Host& one, const Host& other) {
    return attempt_of(one) == attempt_of(other);
  }

  // Now and then the workers miss a peer, or find that the storm is over and their work done.
  void work_on(int node, int starts) {
    timeline_.after(dice_.between(1s, 10s), [=, this] {
      Host& host = hosts_[node];
      if (host.starts != starts || !host.has_workers || host.is_ending) return;
      if (storm_.has_takeovers) check_overlap(host);
      const auto is_there = [&](const Host& peer) {
        return is_same_attempt(peer, host) && !are_split(peer, host) && peer.starts > 0 &&
               peer.cut_until < timeline_.now() &&
               (peer.finding == Finding::finished ||
                (peer.has_workers && peer.finding == Finding::running));
      };
      if (std::ranges::count_if(hosts_, is_there) < host.assignment.node_count) {
        fail(node, Finding::lost_peer);
      } else if (timeline_.now() < stormy_time + 60s) {
        work_on(node, starts);
      } else {
        host.finding = Finding::finished;
        for (int local = 0; local < host.assignment.workers; ++local)
          wiring_.tell(node, 0s, WorkerFinished{host.assignment.first_rank + local});
      }
    });
  }

  void examine(int node) {
    const Host& host = hosts_[node];
    const Finding finding = host.has_workers ? host.finding : Finding::running;
    const bool has_failed = finding == Finding::crashed || finding == Finding::lost_peer;
    wiring_.tell(node, dice_.between(0s, 20ms),
                 Examined{{{.rank = host.assignment.first_rank,
                            .finding = finding,
                            .alive = finding == Finding::running,
                            .exit_code = has_failed ? 1 : 0}}});
  }

  void sweep(int node) {
    const Duration time = dice_.between(0s, 50ms);
    hosts_[node].is_ending = true;
    timeline_.after(time, [this, node, starts = hosts_[node].starts] {
      if (hosts_[node].starts == starts) hosts_[node].has_workers = false;
    });
    wiring_.tell(node, time, Swept{});
  }

  void finish(int node, const Finish& ending) {
    note(node, verdict_text(ending.verdict));
    expect(!hosts_[node].has_workers, "an agent leaves no workers");
    const bool is_of_job = ending.is_shared && ending.verdict.nodes > 0;
    if (is_of_job && !verdict_) verdict_ = ending.verdict;
    if (ending.is_drained) ++drains_;
    // A half that is cut off may be stopped, or fail for good, before it knows that it is.
    if (is_of_job && !storm_.stands_alone && (!storm_.has_takeovers || storm_.is_survivable))
      expect(verdict_ == ending.verdict, "there is one verdict");
    if (is_of_job && !storm_.stands_alone && !has_forgotten_) {
      expect(std::ssize(ending.verdict.earlier) >= ending.verdict.attempts - 1,
             "every attempt is listed");
    }
    if (!is_of_job && timeline_.now() < 5min) replace_agent(node);
  }

  void perform(int node, Action& action) {
    const auto carry_out = Overloaded{
        [&](Prepare& prepare) {
          expect(!hosts_[node].has_workers, "a node runs one attempt at a time");
          hosts_[node].assignment = std::move(prepare.assignment);
          hosts_[node].finding = Finding::running;
          hosts_[node].assigned_at = timeline_.now();
          runs_.insert(hosts_[node].assignment.run);
          expect(!storm_.has_takeovers || !storm_.is_survivable || runs_.size() == 1,
                 "a replacement begins no second job");
          if (storm_.has_takeovers) check_succession(node);
          wiring_.tell(node, dice_.between(0s, 3 * storm_.longest_delay), Prepared{});
          perhaps_strike_soon();
        },
        [&](const TakeOver& takeover) {
          note(node, fmt::format("is elected in term {}", takeover.inheritance.term));
          terms_[{node, takeover.join.run}] = takeover.inheritance.term;
          const Reign& latest = reigns_[takeover.join.run];
          const bool is_behind = takeover.inheritance.roster.progress.attempt < latest.attempt;
          has_forgotten_ = has_forgotten_ || (is_behind && has_ended(latest));
          ++takeovers_;
          perhaps_strike_soon();
        },
        [&](StartWorkers) { start_workers(node); },
        [&](Examine) { examine(node); },
        [&](AskToEnd) {
          hosts_[node].is_ending = true;
          if (!dice_.one_in(10)) wiring_.tell(node, dice_.between(0s, 300ms), WorkersGone{});
          perhaps_strike_soon();
        },
        [&](Sweep) { sweep(node); },
        [&](Renew) { wiring_.tell(node, 0s, Renewed{.store_port = ++ports_}); },
        [&](const Say& say) { note(node, node_event_text(say.event, "it")); },
        [&](const protocol::Notice& notice) {
          for (const Remark& remark : event_text(notice.event)) note(node, remark.text);
        },
        [&](const Finish& ending) { finish(node, ending); },
        [](const auto&) {},
    };
    std::visit(carry_out, action);
  }

  Dice dice_;
  Storm storm_;
  Timeline timeline_;
  std::vector<Host> hosts_;
  Wiring wiring_;
  int agents_ = 0;
  int ports_ = 0;
  int size_ = 0;
  int resizes_ = 0;
  std::map<AttemptId, std::vector<protocol::Assignment>> attempts_;
  std::optional<Verdict> verdict_;
  std::string diary_;

  int takeovers_ = 0;
  int drains_ = 0;
  // A server went on with half of the voters, and ended. The other half never heard how far it got.
  bool has_forgotten_ = false;
  Duration calm_from_ = -1h;
  Duration joined_by_{};                                    // of the latest agent that matters
  std::vector<std::pair<std::set<int>, Duration>> splits_;  // one side of each, and its end
  std::set<std::string> runs_;
  std::map<int, int> agents_on_;
  std::map<std::pair<int, std::string>, int> terms_;  // by node and run
  std::map<std::string, Reign> reigns_;               // by run
};

}  // namespace

TEST_CASE("restarts, resizes and spares") {
  int restarts = 0;
  int resizes = 0;
  const auto all = seeds(600);
  for (const int seed : all) {
    INFO("seed " << seed);
    Chaos chaos(seed, false);
    chaos.run();
    restarts += chaos.restarts();
    resizes += chaos.resizes();
  }
  if (all.size() == 1) return;
  // Otherwise the storms would prove little.
  CHECK(restarts > 3 * std::ssize(all));
  CHECK(resizes > std::ssize(all) / 2);
}

TEST_CASE("takeovers, partitions and drains") {
  int takeovers = 0;
  int drains = 0;
  const auto all = seeds(200);
  for (const int seed : all) {
    INFO("seed " << seed);
    Chaos chaos(seed, true);
    chaos.run();
    takeovers += chaos.takeovers();
    drains += chaos.drains();
  }
  if (all.size() == 1) return;
  CHECK(takeovers > std::ssize(all));
  CHECK(drains > std::ssize(all) / 20);
}

TEST_CASE("takeovers on a scheduler's word") {
  int takeovers = 0;
  const auto all = seeds(60);
  for (const int seed : all) {
    INFO("seed " << seed);
    Chaos chaos(seed, true, true);
    chaos.run();
    takeovers += chaos.takeovers();
  }
  if (all.size() > 1) CHECK(takeovers > std::ssize(all) / 2);
}

}  // namespace ddprun::test
