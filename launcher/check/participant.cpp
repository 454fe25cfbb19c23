#include "launcher/check/participant.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <future>

#include <fmt/core.h>

#include "agent/accelerators/vendor.hpp"
#include "launcher/check/check_runner.hpp"
#include "launcher/check/key_value_client.hpp"
#include "launcher/check/links.hpp"
#include "launcher/check/probe_child.hpp"
#include "launcher/check/profile.hpp"
#include "launcher/check/report.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun::check {
namespace {

// Loading NVIDIA's libraries from a network file system can take this long.
constexpr Duration time_to_load = 60s;

int number_in(const char* variable) {
  return parse_number<int>(environment_variable(variable).value_or("")).value_or(0);
}

// The probe has no code for AMD's GPUs, so it is run as a worker that has none.
bool give_up_amd_gpu() {
  if (!environment_variable("DDPRUN_GPU_INDEX") ||
      environment_variable(gpu_vendor_variable) != "amd")
    return false;
  unsetenv("DDPRUN_GPU_INDEX");
  return true;
}

class Participant {
 public:
  Participant(Options options, bool is_leader)
      : options_(std::move(options)),
        is_leader_(is_leader),
        patience_(options_.patience.value_or(has_gpu_ ? 60s : 15s)),
        store_(rank_) {}

  void run() {
    if (is_leader_) store_.post("profile", encode(profile()));
    if (rank_ == 0) {
      lead();
      return;
    }
    // Every wait of rank 0's is bounded, and the agent ends this one if rank 0 fails.
    while (true) {
      ++step_;
      const auto order =
          decode<Order>(store_.fetch({0}, key("order"), never).front().value_or("{}"));
      take_part(order);
      if (order.kind == Order::Kind::end) return;
    }
  }

 private:
  std::string key(std::string_view what) const { return fmt::format("{} {}", what, step_); }

  Profile profile() {
    Profile profile = machine_.profile();
    profile.first_rank = rank_;
    profile.workers = number_in("LOCAL_WORLD_SIZE");
    profile.assigns_gpus = has_gpu_;
    if (passes_over_gpu_) {
      profile.faults.push_back(
          {.text = "RCCL is not tested, since the probe runs on the CPU beside AMD GPUs",
           .advice = "test it with rccl-tests",
           .is_problem = false});
    }
    if (std::error_code ignored; !std::filesystem::exists(options_.probe, ignored)) {
      profile.no_probe = "this build of ddprun has no probe";
    } else if (const Answer answer = run_probe({options_.probe, "--libraries"}, {}, time_to_load);
               answer.outcome == Answer::Outcome::ok) {
      profile.libraries = answer.detail;
    } else if (contains(answer.detail, "left it out")) {
      profile.no_probe = answer.detail;
    }
    if (number_in("GROUP_WORLD_SIZE") == 1) return profile;

    // The route to the master is the one that workers take.
    const net::Resolution master = net::resolve(environment_variable("MASTER_ADDR").value_or(""));
    const bool is_told = !options_.advertised_address.empty();
    profile.door = open_door(
        is_told || master.addresses.empty() ? "" : net::source_for(master.addresses.front()));
    if (is_told) profile.door.address = options_.advertised_address;
    return profile;
  }

  void take_part(const Order& order) {
    if (order.kind == Order::Kind::all_reduce) {
      for (const Order::Team& team : order.teams) {
        if (std::ranges::count(team.ranks, rank_) > 0)
          store_.post(key("answer"), encode(probe(team)));
      }
    } else if (is_leader_ && order.kind == Order::Kind::health) {
      store_.post(key("answer"), encode(Answer{.faults = machine_.look_again()}));
    } else if (is_leader_) {
      if (order.kind == Order::Kind::end) store_.conclude(order.report, {});
      store_.post(key("answer"), encode(Answer{test_links(order)}));
    }
  }

  Answer probe(const Order::Team& team) const {
    std::vector<std::string> ranks;
    ranks.reserve(team.ranks.size());
    for (const int rank : team.ranks) ranks.push_back(std::to_string(rank));
    // Only its log tells which network NCCL has chosen.
    std::vector<std::string> variables{"NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=INIT",
                                       "NCCL_DEBUG_FILE=/dev/stdout"};
    variables.insert(variables.end(), team.variables.begin(), team.variables.end());
    return run_probe({options_.probe, "--name", key("probe") + " ", "--ranks", join(ranks, ",")},
                     variables, patience_);
  }

  std::vector<Link> test_links(const Order& order) const {
    std::vector<Link> links;
    if (order.kind == Order::Kind::bandwidth && order.targets.at(node_) != node_) {
      const int target = order.targets[node_];
      test_bandwidth(order.doors.at(target), links.emplace_back(Link{node_, target}));
    } else if (order.kind == Order::Kind::reach) {
      for (const int peer : peers_of(node_, static_cast<int>(order.doors.size())))
        links.push_back({node_, peer});
      std::vector<std::future<void>> tests;
      tests.reserve(links.size());
      for (Link& link : links)
        tests.push_back(
            std::async(std::launch::async, test_reach, order.doors.at(link.to), std::ref(link)));
    }
    return links;
  }

  std::vector<Answer> carry_out(const Order& order, const std::vector<int>& ranks) {
    ++step_;
    Duration longest = order.kind == Order::Kind::all_reduce ? patience_ : 2 * longest_link_test;
    if (order.kind == Order::Kind::health) longest = Machine::driver_patience;
    const TimePoint deadline = Clock::now() + longest + timing::unkillable + timing::answer;
    store_.post(key("order"), encode(order));
    take_part(order);
    std::vector<Answer> answers;
    for (const std::optional<std::string>& text : store_.fetch(ranks, key("answer"), deadline))
      answers.push_back(text ? decode<Answer>(*text) : Answer{.detail = "a rank gave no answer"});
    return answers;
  }

  std::vector<Profile> gather_profiles() {
    std::vector<Profile> nodes;
    const TimePoint deadline = Clock::now() + 2 * time_to_load;
    for (int rank = 0; rank < number_in("WORLD_SIZE"); rank += std::max(nodes.back().workers, 1)) {
      const std::optional<std::string> text = store_.fetch({rank}, "profile", deadline).front();
      if (!text)
        throw std::runtime_error(fmt::format("node {} did not describe itself", nodes.size()));
      nodes.push_back(decode<Profile>(*text));
    }
    return nodes;
  }

  // Nodes that were started by hand each print the report, if it is small enough to be sent round.
  void lead() {
    const Findings findings =
        run_checks(gather_profiles(), std::bind_front(&Participant::carry_out, this));
    const std::string report =
        options_.prints_json ? report_json(findings) : report_table(findings);
    const bool is_small = report.size() < protocol::max_posting_hex_bytes / 4;
    std::vector<int> leaders;
    leaders.reserve(findings.nodes.size());
    for (const Profile& node : findings.nodes) leaders.push_back(node.first_rank);
    carry_out({.report = is_small ? report : ""}, leaders);
    store_.conclude(is_small ? "" : report, failure_of(findings));
  }

  Options options_;
  int rank_ = number_in("RANK");
  int node_ = number_in("GROUP_RANK");
  bool is_leader_;  // the first rank on its node, which reports for the node
  bool passes_over_gpu_ = give_up_amd_gpu();
  bool has_gpu_ = environment_variable("DDPRUN_GPU_INDEX").has_value();
  Duration patience_;
  KeyValueClient store_;
  Machine machine_;
  int step_ = 0;
};

}  // namespace

// LOCAL_RANK is 0 in every worker that sees only its own GPU.
int run_participant(const std::vector<std::string>& arguments) {
  Options options{.probe = arguments.at(1),
                  .advertised_address = arguments.at(2),
                  .prints_json = arguments.at(4) == "json"};
  if (const auto milliseconds = parse_number<std::int64_t>(arguments.at(3)))
    options.patience = std::chrono::milliseconds(*milliseconds);
  Participant(std::move(options), arguments.at(0) == "0").run();
  return 0;
}

}  // namespace ddprun::check
