#include "launcher/backends/launch_controller.hpp"

#include <csignal>
#include <set>

#include "catch.hpp"
#include "dice.hpp"

namespace ddprun::test {
namespace {

LaunchController::NodeList cast_of(int nodes) {
  return {.hosts = std::vector<std::string>(nodes, "gpu"),
          .launcher_host = "login",
          .needs_server = true,
          .node_timeout = 120s};
}

// Checks every action against what a real transport could take.
class Stage {
 public:
  explicit Stage(int nodes) : Stage(cast_of(nodes)) {}
  explicit Stage(LaunchController::NodeList node_list) : controller(std::move(node_list)) {
    perform(controller.start());
  }

  void perform(const controller::Actions& actions) {
    for (const controller::Action& action : actions) {
      REQUIRE(!conclusion);
      if (const auto* const open = std::get_if<controller::Open>(&action)) {
        REQUIRE(opening.insert(open->node).second);
        REQUIRE(opening.size() <= LaunchController::most_opening);
      } else if (const auto* const order = std::get_if<controller::GiveOrder>(&action)) {
        REQUIRE((ready.erase(order->node) == 1 && order->server.has_value() == (order->node != 0)));
        ordered.insert(order->node);
      } else if (const auto* const tell = std::get_if<controller::Tell>(&action)) {
        REQUIRE((ready.contains(tell->node) || ordered.contains(tell->node)));
      } else if (const auto* const hang_up = std::get_if<controller::HangUp>(&action)) {
        for (std::set<int>* nodes : {&opening, &ready, &ordered}) nodes->erase(hang_up->node);
      } else if (const auto* const end = std::get_if<controller::Conclude>(&action)) {
        conclusion = *end;
      }
    }
  }

  void greet(int node) {
    opening.erase(node);
    ready.insert(node);
    perform(controller.on_ready(node));
    if (node == 0) perform(controller.on_server(0, {}));
  }

  void end(int node, const launcher_link::Ended& ended) {
    perform(controller.on_ended(node, ended));
    perform(controller.on_gone(node, {}));
  }

  LaunchController controller;
  std::set<int> opening, ready, ordered;
  std::optional<controller::Conclude> conclusion;
};

int exit_code_after(const launcher_link::Ended& first, const launcher_link::Ended& second) {
  Stage stage(2);
  stage.greet(1);
  stage.greet(0);
  stage.end(0, first);
  stage.end(1, second);
  return stage.conclusion->exit_code;
}

std::string cause_after_pause(Duration pause, int beats_until_start) {
  Stage stage(2);
  stage.greet(1);
  stage.greet(0);
  stage.controller.note_pause(pause);
  for (int beat = 0; beat < beats_until_start; ++beat)
    stage.perform(stage.controller.on_heartbeat());
  stage.perform(stage.controller.on_started(1, 2));
  for (const int node : {1, 0}) stage.perform(stage.controller.on_gone(node, {"it was closed"}));
  return stage.conclusion->verdict->causes.front().headline;
}

TEST_CASE("nodes that are lost while the launcher is suspended are not blamed") {
  CHECK(cause_after_pause(150s, 1).starts_with("the launcher on login was suspended for "));
  CHECK(cause_after_pause(100s, 1).ends_with("was lost: it was closed"));
  CHECK(cause_after_pause(150s, 5).ends_with("was lost: it was closed"));
}

launcher_link::Ended ending(int code, bool is_shared) {
  return {{.causes = std::vector<Cause>(code == 0 ? 0 : 1, {.exit_code = code}), .nodes = 2},
          is_shared};
}

}  // namespace

TEST_CASE("the server's verdict beats a node's own, and then a failure beats a success") {
  CHECK(exit_code_after(ending(125, false), ending(7, true)) == 7);
  CHECK(exit_code_after(ending(7, true), ending(125, false)) == 7);
  CHECK(exit_code_after(ending(0, false), ending(7, false)) == 7);
}

TEST_CASE("a job that may restart outlives its nodes, which are opened again until it ends") {
  LaunchController::NodeList node_list = cast_of(3);
  node_list.least_nodes = 2;
  node_list.reopens = true;
  Stage stage(node_list);
  for (const int node : {0, 1, 2}) stage.greet(node);
  stage.perform(stage.controller.on_started(0, 3));
  for (int tries = 1; tries <= 3; ++tries) {
    stage.perform(stage.controller.on_gone(2, {}));
    for (int beat = 0; beat < tries; ++beat) {
      REQUIRE(stage.opening.empty());
      stage.perform(stage.controller.on_heartbeat());
    }
    REQUIRE(stage.opening == std::set{2});
    REQUIRE(stage.ordered == std::set{0, 1});
  }
  stage.end(0, ending(0, true));
  stage.end(1, ending(0, true));
  CHECK(stage.conclusion->exit_code == 0);
}

TEST_CASE("a launch concludes once, and succeeds only if nothing went wrong") {
  for (int seed = 0; seed < 300; ++seed) {
    INFO("seed " << seed);
    Dice dice(seed);
    Stage stage(dice.between(1, 30));
    const auto any_of = [&](const std::set<int>& nodes) {
      return *std::next(nodes.begin(), dice.below(static_cast<int>(nodes.size())));
    };
    bool went_wrong = false;
    while (!stage.opening.empty()) {
      const int trouble = dice.below(60);
      went_wrong = went_wrong || trouble < 2;
      if (trouble == 0) stage.perform(stage.controller.on_stop(SIGTERM));
      if (trouble == 1) stage.perform(stage.controller.on_gone(any_of(stage.opening), {}));
      if (trouble > 1) stage.greet(any_of(stage.opening));
    }
    while (!went_wrong && !stage.ordered.empty()) stage.end(any_of(stage.ordered), ending(0, true));
    // After trouble, even nodes that say nothing more cannot hold the launcher.
    for (int beat = 0; beat < 61 && !stage.conclusion; ++beat)
      stage.perform(stage.controller.on_heartbeat());
    REQUIRE(stage.conclusion);
    REQUIRE((stage.conclusion->exit_code != 0) == went_wrong);
  }
}

}  // namespace ddprun::test
