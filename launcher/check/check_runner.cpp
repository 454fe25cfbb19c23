#include "launcher/check/check_runner.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <set>

#include <fmt/core.h>

#include "launcher/check/nccl_findings.hpp"
#include "launcher/check/network_findings.hpp"
#include "rendezvous/analysis/known_errors.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::check {
namespace {

using Variables = std::vector<std::string>;
using Pair = std::pair<int, int>;  // the lower first

constexpr const char* check_interfaces =
    "see that NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, if set, name interfaces that reach each "
    "other; NCCL_DEBUG=WARN says more";

struct Remedy {
  Variables variables;
  std::string_view meaning;
};

const std::vector<Remedy>& remedies() {
  static const std::vector<Remedy> all{
      {{"NCCL_P2P_DISABLE=1"},
       "peer-to-peer between its GPUs is broken, often by PCI ACS or the IOMMU"},
      {{"NCCL_SHM_DISABLE=1"}, "shared memory is broken, often because /dev/shm is too small"},
      {{"NCCL_IB_DISABLE=1"}, "InfiniBand or RoCE is broken, and TCP is slower"},
      {{"NCCL_NVLS_ENABLE=0"},
       "NVLink SHARP is broken, often by the fabric manager or an NVSwitch"},
      {{"NCCL_MNNVL_ENABLE=0"},
       "NVLink between nodes is broken, often because nvidia-imex is not set up"},
      {{"NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1", "NCCL_IB_DISABLE=1", "NCCL_NVLS_ENABLE=0",
        "NCCL_MNNVL_ENABLE=0"},
       "more than one of NCCL's transports is broken"}};
  return all;
}

std::string advice_on(const Trial& trial, std::string otherwise) {
  const ErrorText* const known = classify_error_text(trial.problem);
  return known != nullptr && known->meaning == TextClass::cause ? std::string(known->advice)
                                                                : std::move(otherwise);
}

// CUDA's errors for a driver that is older than the program's toolkit (35, 222), and for a program
// that has no code for this GPU (209).
bool is_builds_fault(const Trial& trial) {
  return std::ranges::any_of(std::array{"(error 35)", "(error 209)", "(error 222)"},
                             [&](const char* code) { return contains(trial.problem, code); });
}

class CheckRunner {
 public:
  CheckRunner(std::vector<Profile> nodes, const CarryOut& carry_out)
      : found_{std::move(nodes)}, carry_out_(carry_out) {}

  Findings run() && {
    for (const int node : found_.all_nodes()) add_faults(node, found_.nodes[node].faults);
    if (found_.nodes.size() > 1) test_network();
    const auto unable =
        std::ranges::find_if_not(found_.nodes, &std::string::empty, &Profile::no_probe);
    if (unable == found_.nodes.end()) {
      test_across(test_within());
      say_which_nccl_ran();
    } else {
      found_.notes.push_back(
          fmt::format("no all-reduce was run: on {}, {}", unable->host, unable->no_probe));
    }
    const std::vector<Answer> health = carry_out_({.kind = Order::Kind::health}, leaders());
    for (const int node : found_.all_nodes()) add_faults(node, health[node].faults);
    return std::move(found_);
  }

 private:
  std::vector<int> leaders() const {
    std::vector<int> ranks;
    ranks.reserve(found_.nodes.size());
    for (const Profile& node : found_.nodes) ranks.push_back(node.first_rank);
    return ranks;
  }

  void add_faults(int node, const std::vector<Fault>& faults) {
    for (const Fault& fault : faults) {
      const std::string text = found_.names_of({node}) + ": " + fault.text;
      if (!faults_said_.insert(text).second) continue;
      if (fault.is_problem) {
        found_.problems.push_back({{node}, text, fault.advice});
      } else {
        found_.notes.push_back(text + "; " + fault.advice);
      }
    }
  }

  void say_which_nccl_ran() {
    const auto node = std::ranges::find_if(found_.nodes, [](const Profile& each) {
      return each.assigns_gpus && !each.libraries.empty();
    });
    if (node == found_.nodes.end() || node->libraries.ends_with("from the job's Python")) return;
    found_.notes.push_back(fmt::format(
        "the all-reduces used ddprun's own libraries ({}); PyTorch's wheels bring another NCCL, "
        "which may behave differently",
        node->libraries));
  }

  void test_network() {
    Order order{.kind = Order::Kind::reach};
    for (const Profile& node : found_.nodes) order.doors.push_back(node.door);
    const std::vector<Answer> reached = carry_out_(order, leaders());

    // All send to the next at once, as in an all-reduce's ring.
    order.kind = Order::Kind::bandwidth;
    for (const int node : found_.all_nodes()) {
      const std::vector<Link>& links = reached[node].links;
      const auto next = std::ranges::find_if(links, &std::string::empty, &Link::problem);
      order.targets.push_back(next == links.end() ? node : next->to);
      if (links.empty())
        found_.problems.push_back({{node}, found_.names_of({node}) + " did not finish its tests"});
    }
    const std::vector<Answer> measured = carry_out_(order, leaders());
    for (const int node : found_.all_nodes()) {
      for (Link link : reached[node].links) {
        for (const Link& more : measured[node].links) {
          if (more.to != link.to) continue;
          link = {node,
                  link.to,
                  more.problem,
                  link.round_trip,
                  more.one_connection,
                  more.many_connections};
        }
        if (!link.problem.empty()) blocked_.insert(std::minmax(link.from, link.to));
        found_.links.push_back(std::move(link));
      }
    }
    cut_off_ = judge_network(found_);
  }

  // The teams share no node, and run at once.
  std::vector<Trial> run_trials(std::vector<Trial> trials) {
    Order order{.kind = Order::Kind::all_reduce};
    std::vector<int> ranks;
    for (const Trial& trial : trials) {
      Order::Team& team = order.teams.emplace_back(Order::Team{.variables = trial.variables});
      for (const int node : trial.nodes) {
        for (int local = 0; local < found_.nodes[node].workers; ++local)
          team.ranks.push_back(found_.nodes[node].first_rank + local);
      }
      ranks.insert(ranks.end(), team.ranks.begin(), team.ranks.end());
    }
    const std::vector<Answer> answers = carry_out_(order, ranks);
    auto first = answers.begin();
    for (std::size_t at = 0; at < trials.size(); ++at) {
      const auto end = first + std::ssize(order.teams[at].ranks);
      const auto worst = std::ranges::min_element(first, end, {}, &Answer::outcome);
      if (worst->outcome == Answer::Outcome::ok) {
        trials[at].bus_bandwidth = parse_number<std::int64_t>(worst->detail).value_or(0);
      } else if (worst->outcome == Answer::Outcome::hung) {
        trials[at].problem = worst->detail;
      } else {
        trials[at].problem =
            fmt::format("rank {}: {}", ranks[worst - answers.begin()], worst->detail);
      }
      if (std::string& network = found_.nodes[trials[at].nodes.front()].nccl_network;
          network.empty() && trials[at].variables.empty()) {
        network = first->nccl_network;
      }
      first = end;
    }
    found_.trials.insert(found_.trials.end(), trials.begin(), trials.end());
    return trials;
  }

  // Returns those that no remedy helps. Gloo has no transports to switch off.
  std::vector<Trial> try_remedies(std::vector<Trial> failed) {
    for (const Remedy& remedy : remedies()) {
      std::vector<Trial> again;
      for (const Trial& trial : failed) {
        std::set<std::string> variables(trial.variables.begin(), trial.variables.end());
        variables.insert(remedy.variables.begin(), remedy.variables.end());
        if (found_.nodes[trial.nodes.front()].assigns_gpus &&
            variables.size() > trial.variables.size())
          again.push_back({trial.nodes, {variables.begin(), variables.end()}});
      }
      if (again.empty()) continue;
      for (const Trial& trial : run_trials(std::move(again))) {
        if (!trial.passed()) continue;
        std::erase_if(failed, [&](const Trial& each) { return each.nodes == trial.nodes; });
        needed_.insert(remedy.variables.begin(), remedy.variables.end());
        const std::string setting = join(trial.variables, " ");
        found_.problems.push_back(
            {trial.nodes,
             fmt::format("the all-reduce {} {} works only with {}",
                         trial.nodes.size() == 1 ? "on" : "across", found_.names_of(trial.nodes),
                         setting),
             fmt::format("{}; until it is mended, set {}", remedy.meaning, setting)});
      }
    }
    return failed;
  }

  // Returns the nodes that are fit to be tried together.
  std::vector<int> test_within() {
    std::vector<int> fit = found_.all_nodes();
    // Gloo would stand in for NCCL there, and pass.
    std::erase_if(fit, [this](int node) {
      return found_.nodes[node].has_faulty_driver && !found_.nodes[node].assigns_gpus;
    });
    std::vector<Trial> trials;
    trials.reserve(fit.size());
    for (const int node : fit) trials.push_back({{node}});
    trials = run_trials(std::move(trials));
    compare_within(found_, trials, std::bind_front(&CheckRunner::run_trials, this));
    if (found_.nodes.size() > 1) judge_nccl_networks(found_);
    std::erase_if(trials, std::mem_fn(&Trial::passed));
    for (const int node : blame_build(trials)) std::erase(fit, node);
    std::erase_if(trials, is_builds_fault);
    for (const Trial& trial : try_remedies(std::move(trials))) {
      std::erase(fit, trial.nodes.front());
      found_.problems.push_back({trial.nodes,
                                 fmt::format("the all-reduce within {} fails: {}",
                                             found_.names_of(trial.nodes), trial.problem),
                                 advice_on(trial, "mend that node, or leave it out")});
    }
    std::erase_if(fit, [this](int node) { return cut_off_.contains(node); });
    return fit;
  }

  // Returns the nodes on which this build of the probe cannot run, which says nothing against them.
  std::vector<int> blame_build(std::vector<Trial> failed) {
    std::erase_if(failed, std::not_fn(is_builds_fault));
    std::vector<int> nodes;
    nodes.reserve(failed.size());
    for (const Trial& trial : failed) nodes.push_back(trial.nodes.front());
    if (nodes.empty()) return nodes;
    const Profile& first = found_.nodes[nodes.front()];
    found_.problems.push_back(
        {{},
         fmt::format("this build of ddprun ({}) does not suit the driver or the GPUs of {}, so no "
                     "all-reduce was run there: {}",
                     first.libraries, found_.names_of(nodes), failed.front().problem),
         fmt::format(
             "build ddprun with a CUDA toolkit that supports those GPUs and is no newer than "
             "the driver's{}; programs that bring their own CUDA, as PyTorch does, may "
             "run well there",
             first.cuda.empty() ? "" : " CUDA " + first.cuda)});
    return nodes;
  }

  void test_across(const std::vector<int>& nodes) {
    if (nodes.size() < 2) return;
    const Trial trial = run_trials({{nodes, {needed_.begin(), needed_.end()}}}).front();
    if (trial.passed() && blocked_.empty())
      compare_across(found_, trial, std::bind_front(&CheckRunner::run_trials, this));
    const bool is_explained = std::ranges::any_of(blocked_, [&](const Pair& pair) {
      return std::ranges::count(nodes, pair.first) > 0 &&
             std::ranges::count(nodes, pair.second) > 0;
    });
    if (trial.passed() || (!is_explained && try_remedies({trial}).empty())) return;
    const std::size_t known_problems = found_.problems.size();
    if (nodes.size() > 2) isolate(nodes, trial.variables);
    if (is_explained || found_.problems.size() > known_problems) return;
    found_.problems.push_back(
        {nodes,
         fmt::format("the all-reduce across {} fails{}: {}", found_.names_of(nodes),
                     nodes.size() > 2 ? ", although every pair that was tried passes" : "",
                     trial.problem),
         advice_on(trial, check_interfaces)});
  }

  // Finds faulty nodes by testing pairs. A node that passes with any partner is good. Each round
  // gives the rest a new partner, a good one if available.
  void isolate(const std::vector<int>& nodes, const Variables& variables) {
    constexpr int rounds = 3;
    std::set<int> good;
    std::set<Pair> tried = blocked_;
    std::vector<Trial> failed;
    for (int round = 0; round < rounds; ++round) {
      std::vector<int> free = nodes;
      std::ranges::stable_partition(free, [&](int node) { return good.contains(node); });
      std::vector<Trial> pairs;
      for (const int node : nodes) {
        if (good.contains(node) || std::ranges::count(free, node) == 0) continue;
        const auto partner = std::ranges::find_if(free, [&](int other) {
          return other != node && !tried.contains(std::minmax(node, other));
        });
        if (partner == free.end()) continue;
        const Pair pair = std::minmax(node, *partner);
        tried.insert(pair);
        pairs.push_back({{pair.first, pair.second}, variables});
        std::erase_if(free, [&](int each) { return each == pair.first || each == pair.second; });
      }
      if (pairs.empty()) break;
      for (Trial& trial : run_trials(std::move(pairs))) {
        if (trial.passed()) good.insert(trial.nodes.begin(), trial.nodes.end());
        if (!trial.passed()) failed.push_back(std::move(trial));
      }
    }
    blame_pairs(failed, good);
  }

  void blame_pairs(const std::vector<Trial>& failed, const std::set<int>& good) {
    std::set<int> bad;
    for (const Trial& trial : failed) {
      const bool is_first_good = good.contains(trial.nodes.front());
      const int suspect = is_first_good ? trial.nodes.back() : trial.nodes.front();
      if (is_first_good == good.contains(trial.nodes.back()) || !bad.insert(suspect).second)
        continue;
      found_.problems.push_back(
          {{suspect},
           fmt::format("{} fails an all-reduce with nodes that pass one without it: {}",
                       found_.names_of({suspect}), trial.problem),
           advice_on(trial,
                     "compare its interfaces and its NCCL_* and GLOO_* variables with the "
                     "others', or leave it out")});
    }
    for (const Trial& trial : failed) {
      if (good.empty() || bad.contains(trial.nodes.front()) || bad.contains(trial.nodes.back()))
        continue;
      found_.problems.push_back({trial.nodes,
                                 fmt::format("the all-reduce between {} fails: {}",
                                             found_.names_of(trial.nodes), trial.problem),
                                 advice_on(trial, "look at the network between those two")});
    }
    if (good.empty() && !failed.empty() && blocked_.empty()) {
      found_.problems.push_back({{},
                                 "no two nodes pass an all-reduce: " + failed.front().problem,
                                 advice_on(failed.front(), check_interfaces)});
    }
  }

  Findings found_;
  const CarryOut& carry_out_;
  std::set<Pair> blocked_;
  std::set<int> cut_off_;
  std::set<std::string> needed_;  // the remedies that have helped
  std::set<std::string> faults_said_;
};

}  // namespace

Findings run_checks(std::vector<Profile> nodes, const CarryOut& carry_out) {
  return CheckRunner(std::move(nodes), carry_out).run();
}

std::vector<int> peers_of(int node, int node_count) {
  constexpr int most_peers = 63;
  const int count = std::min(node_count - 1, most_peers);
  std::vector<int> peers;
  peers.reserve(count);
  for (std::int64_t at = 0; at < count; ++at)
    peers.push_back(static_cast<int>((node + 1 + at * (node_count - 1) / count) % node_count));
  return peers;
}

}  // namespace ddprun::check
