#include "launcher/check/report.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <set>

#include <fmt/core.h>

#include "launcher/check/links.hpp"
#include "launcher/check/network_findings.hpp"
#include "launcher/render/document.hpp"
#include "launcher/render/table.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::check {
namespace {

struct Property {
  const char* title;
  const char* key;
  std::string Profile::* value;
  bool is_optional = false;  // it has no row unless some node has it
};

constexpr auto properties = std::to_array<Property>({
    {"driver", "driver", &Profile::driver},
    {"CUDA", "cuda", &Profile::cuda, true},
    {"libraries", "libraries", &Profile::libraries},
    {"GPUs", "gpus", &Profile::gpus},
    {"NVLinks", "nvlinks", &Profile::nvlinks, true},
    {"interfaces", "interfaces", &Profile::interfaces},
    {"NCCL network", "nccl_network", &Profile::nccl_network, true},
    {"limits", "limits", &Profile::limits},
    {"/dev/shm", "shared_memory", &Profile::shared_memory},
});

struct Variant {
  std::string value;
  std::vector<int> nodes;
  bool is_odd = false;
};

// The commonest first. Where none is, all are odd.
std::vector<Variant> variants_of(const Findings& findings, const Property& property) {
  std::map<std::string, std::vector<int>> by_value;
  for (const int node : findings.all_nodes())
    by_value[findings.nodes[node].*property.value].push_back(node);
  std::vector<Variant> variants;
  variants.reserve(by_value.size());
  for (auto& [value, nodes] : by_value) variants.push_back({value, std::move(nodes), true});
  std::ranges::sort(variants, {}, [](const Variant& each) {
    return std::pair(-std::ssize(each.nodes), each.nodes.front());
  });
  variants.front().is_odd =
      variants.size() > 1 && variants[1].nodes.size() == variants[0].nodes.size();
  return variants;
}

std::string who(const Findings& findings, const std::vector<int>& nodes) {
  return nodes.size() > 1 && nodes.size() == findings.nodes.size() ? "all"
                                                                   : findings.names_of(nodes);
}

std::string range_text(const std::string& least, const std::string& most) {
  return least == most ? least : least + " to " + most;
}

std::string time_text(Duration time) {
  return fmt::format("{:.3f} ms", std::chrono::duration<double, std::milli>(time).count());
}

void add_links(const Findings& findings, Rows& table) {
  constexpr std::size_t most_rows = 8;
  std::vector<Link> working = findings.links;
  std::erase_if(working, [](const Link& link) { return !link.problem.empty(); });
  if (findings.links.empty()) return;
  table.push_back(
      {"reach", "all", working.size() == findings.links.size() ? "ok" : "FAIL",
       fmt::format("{} of {} connections work", working.size(), findings.links.size())});
  if (working.empty()) return;
  const auto [nearest, furthest] = std::ranges::minmax(working, {}, &Link::round_trip);
  table.push_back({"round trip", "all", "",
                   range_text(time_text(nearest.round_trip), time_text(furthest.round_trip))});

  std::erase_if(working, [](const Link& link) { return link.many_connections == 0; });
  if (working.size() > most_rows) {
    std::ranges::sort(working, {}, &Link::many_connections);
    working.erase(working.begin() + most_rows - 1, working.end() - 1);
  }
  for (const Link& link : working) {
    table.push_back({"bandwidth",
                     findings.names_of({link.to}) + " to " + findings.names_of({link.from}), "",
                     fmt::format("{} with 1 connection, {} with {}", rate_text(link.one_connection),
                                 rate_text(link.many_connections), many_connections)});
  }
}

// Single nodes that passed at the first try share a row, as do pairs that were compared.
void add_trials(const Findings& findings, Rows& table) {
  const auto speed = [](std::int64_t least, std::int64_t most) {
    return most == 0 ? "one rank"
                     : "bus bandwidth " + range_text(bus_rate_text(least), bus_rate_text(most));
  };
  std::vector<int> plain;
  std::vector<std::int64_t> rates;
  Rows rest;
  std::set<int> paired;
  std::vector<std::int64_t> pair_rates;
  for (const Trial& trial : findings.trials) {
    if (trial.passed() && trial.is_comparison) {
      if (trial.nodes.size() == 1) continue;
      paired.insert(trial.nodes.begin(), trial.nodes.end());
      pair_rates.push_back(trial.bus_bandwidth);
      continue;
    }
    if (trial.passed() && trial.nodes.size() == 1 && trial.variables.empty()) {
      plain.push_back(trial.nodes.front());
      rates.push_back(trial.bus_bandwidth);
      continue;
    }
    const std::string setting =
        trial.variables.empty() ? "" : "with " + join(trial.variables, " ") + ": ";
    rest.push_back({trial.nodes.size() == 1 ? "all-reduce within" : "all-reduce across",
                    who(findings, trial.nodes), trial.passed() ? "ok" : "FAIL",
                    setting + (trial.passed() ? speed(trial.bus_bandwidth, trial.bus_bandwidth)
                                              : printable(trial.problem, 100))});
  }
  if (!plain.empty()) {
    table.push_back({"all-reduce within", who(findings, plain), "ok",
                     speed(std::ranges::min(rates), std::ranges::max(rates))});
  }
  table.insert(table.end(), rest.begin(), rest.end());
  if (!paired.empty()) {
    table.push_back({"all-reduce in pairs", who(findings, {paired.begin(), paired.end()}), "ok",
                     speed(std::ranges::min(pair_rates), std::ranges::max(pair_rates))});
  }
}

Document if_measured(std::int64_t figure) { return figure == 0 ? Document() : Document(figure); }

Document node_documents(const Findings& findings) {
  Document nodes = Document::array();
  for (const Profile& node : findings.nodes) {
    nodes.push_back({{"node_rank", nodes.size()},
                     {"host", node.host},
                     {"address", node.door.address},
                     {"workers", node.workers},
                     {"odd", Document::array()}});
  }
  for (const Property& property : properties) {
    for (const Variant& variant : variants_of(findings, property)) {
      for (const int node : variant.nodes) {
        nodes[node][property.key] = or_null(variant.value);
        if (variant.is_odd) nodes[node]["odd"].push_back(property.key);
      }
    }
  }
  return nodes;
}

}  // namespace

std::string report_table(const Findings& findings) {
  constexpr std::size_t most_problems = 20;
  Rows table{{"CHECK", "NODES", "", "RESULT"}};
  for (const Property& property : properties) {
    if (property.is_optional &&
        std::ranges::all_of(findings.nodes, &std::string::empty, property.value))
      continue;
    for (const Variant& variant : variants_of(findings, property)) {
      table.push_back({property.title, who(findings, variant.nodes), variant.is_odd ? "ODD" : "",
                       variant.value.empty() ? "none" : variant.value});
    }
  }
  add_links(findings, table);
  add_trials(findings, table);

  std::string text = aligned(table, "") + "\n";
  const auto add = [&](std::string_view title, const std::string& line) {
    text += fmt::format("{}: {}\n", title, printable(line, 2 * max_line_bytes));
  };
  for (const std::string& note : findings.notes) add("note", note);
  for (std::size_t at = 0; at < std::min(findings.problems.size(), most_problems); ++at) {
    const Problem& problem = findings.problems[at];
    add("problem", problem.text);
    const bool is_said_next = at + 1 < std::min(findings.problems.size(), most_problems) &&
                              findings.problems[at + 1].advice == problem.advice;
    if (!problem.advice.empty() && !is_said_next) add("advice", problem.advice);
  }
  add(findings.problems.empty() ? "passed" : "failed",
      fmt::format("{} on {}", counted(std::ssize(findings.problems), "problem"),
                  counted(std::ssize(findings.nodes), "node")));
  return text;
}

std::string report_json(const Findings& findings) {
  Document document{{"version", 1},
                    {"passed", findings.problems.empty()},
                    {"nodes", node_documents(findings)},
                    {"links", Document::array()},
                    {"all_reduces", Document::array()},
                    {"problems", Document::array()},
                    {"notes", findings.notes}};
  for (const Link& link : findings.links) {
    document["links"].push_back({{"from", link.from},
                                 {"to", link.to},
                                 {"problem", or_null(link.problem)},
                                 {"round_trip_us", if_measured(link.round_trip / 1us)},
                                 {"bytes_per_second_one", if_measured(link.one_connection)},
                                 {"bytes_per_second_many", if_measured(link.many_connections)}});
  }
  for (const Trial& trial : findings.trials) {
    document["all_reduces"].push_back({{"nodes", trial.nodes},
                                       {"variables", trial.variables},
                                       {"problem", or_null(trial.problem)},
                                       {"bus_bytes_per_second", if_measured(trial.bus_bandwidth)}});
  }
  for (const Problem& problem : findings.problems) {
    document["problems"].push_back(
        {{"nodes", problem.nodes}, {"summary", problem.text}, {"advice", or_null(problem.advice)}});
  }
  return pretty(document);
}

std::optional<Cause> failure_of(const Findings& findings) {
  if (findings.problems.empty()) return std::nullopt;
  const Problem& first = findings.problems.front();
  Cause cause{.kind = CauseKind::rendezvous,
              .exit_code = exit_code::infrastructure,
              .headline = "the check failed: " + first.text,
              .summary = first.text,
              .advice = first.advice};
  if (findings.problems.size() > 1)
    cause.evidence = {"and " + counted(std::ssize(findings.problems) - 1, "more problem")};
  if (first.nodes.size() == 1) {
    cause.node_rank = first.nodes.front();
    cause.host = findings.nodes.at(first.nodes.front()).host;
  }
  return cause;
}

}  // namespace ddprun::check
