#include "simulation/scenario.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "dice.hpp"

namespace ddprun::test {
namespace {

void add_nodes(Scenario& scenario, Dice& dice, int count) {
  const auto spread = dice.pick<Duration>({1ms, 2s, 60s});
  for (int node = 0; node < count; ++node) {
    const int drift = dice.between(200, 100'000) * dice.pick({-1, 1});
    const NodeScript& script =
        scenario.nodes.emplace_back(NodeScript{.workers = dice.between(1, count > 100 ? 2 : 4),
                                               .first_rank = scenario.world_size,
                                               .starts_at = dice.between(0s, spread),
                                               .clock = {dice.between(1h, 1000h), drift}});
    scenario.world_size += script.workers;
  }
}

bool suits(const Scenario& scenario) {
  switch (scenario.fault) {
    case Fault::early_exit:
    case Fault::stall:
    case Fault::two_faults: return scenario.culprit != scenario.second_culprit;
    case Fault::agent_killed:
    case Fault::cut_off: return scenario.nodes.size() > 1;
    // Node 0 with a mistake would be the standard that the others are held to.
    default: return !scenario.is_set_up_mistake() || scenario.node_of(scenario.culprit) > 0;
  }
}

void choose_fault(Scenario& scenario, Dice& dice) {
  do {
    scenario.fault = static_cast<Fault>(dice.below(static_cast<int>(Fault::never_starts) + 1));
    scenario.culprit = dice.one_in(5) ? 0 : dice.below(scenario.world_size);
    scenario.second_culprit = dice.below(scenario.world_size);
  } while (!suits(scenario));
  scenario.peers_notice =
      scenario.fault == Fault::early_exit || scenario.fault == Fault::stall || !dice.one_in(4);
  // Under a second, some nodes have not even had their assignments.
  const bool may_be_instant = scenario.fault <= Fault::exit_code;
  scenario.fault_at =
      may_be_instant && dice.one_in(4) ? dice.between(0s, 20ms) : dice.between(1s, 40s);

  if (scenario.is_set_up_mistake()) {
    // A mistake is kept for latecomers for a few seconds only.
    for (NodeScript& node : scenario.nodes) node.starts_at %= 2s;
  }
}

void add_nuisances(Scenario& scenario, Dice& dice) {
  const int nodes = static_cast<int>(scenario.nodes.size());
  if (scenario.is_set_up_mistake() || nodes == 1) return;
  if (dice.one_in(3)) {
    // A silence that overlapped a failure would rightly count as a lost node, so it comes first.
    const Duration length = dice.between(1s, std::min<Duration>(30s, scenario.timeouts.node / 2));
    const auto kind = dice.pick({Nuisance::Kind::blip, Nuisance::Kind::starvation});
    scenario.nuisances.push_back({kind, dice.below(nodes), 1s, length});
    scenario.fault_at += length + 3s;
  }
  const int culprits_node = scenario.node_of(scenario.culprit);
  for (int resets = dice.below(4); resets > 0; --resets) {
    const int node = dice.one_in(2) ? culprits_node : dice.below(nodes);
    const bool is_repeat = std::ranges::count(scenario.nuisances, node, &Nuisance::node) > 0;
    const Duration at = scenario.fault_at + dice.between(-100ms, dice.pick({100ms, 700ms}));
    if (node != 0 && !is_repeat) scenario.nuisances.push_back({Nuisance::Kind::reset, node, at});
  }
}

}  // namespace

int Scenario::node_of(int rank) const {
  const auto next = std::ranges::upper_bound(nodes, rank, {}, &NodeScript::first_rank);
  return static_cast<int>(next - nodes.begin()) - 1;
}

std::string Scenario::describe() const {
  std::string text =
      fmt::format("seed {}: {} nodes, {} ranks, fault {} of rank {} on node {} at {} ms, peers {}",
                  seed, nodes.size(), world_size, static_cast<int>(fault), culprit,
                  node_of(culprit), fault_at / 1ms, peers_notice ? "notice" : "are idle");
  for (const Nuisance& each : nuisances) {
    text += fmt::format("; nuisance {} on node {} at {} ms for {} ms", static_cast<int>(each.kind),
                        each.node, each.at / 1ms, each.length / 1ms);
  }
  return text;
}

Scenario make_scenario(std::uint64_t seed, int most_nodes, int least_nodes) {
  Dice dice(seed);
  Scenario scenario{.seed = seed};
  add_nodes(scenario, dice, dice.between(least_nodes, most_nodes));
  scenario.timeouts.join = 90s;
  scenario.timeouts.node = dice.pick({20s, 120s});
  scenario.longest_delay = dice.pick<Duration>({200us, 5ms, 60ms});
  choose_fault(scenario, dice);
  add_nuisances(scenario, dice);
  return scenario;
}

}  // namespace ddprun::test
