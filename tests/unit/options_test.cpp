#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "catch.hpp"
#include "launcher/options/flags.hpp"
#include "launcher/options/parser.hpp"
#include "launcher/options/values.hpp"
#include "launcher/plan/run_plan.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::test {
namespace {

using Variables = std::map<std::string, std::string>;
using Hosting = RendezvousConfig::Hosting;

AgentConfig config_of(const std::string& options, const Variables& variables = {}) {
  const ReadVariable read = [&](const char* name) {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  };
  return plan_run(parse_command_line(split(trim(options + " /bin/true"), ' '), read), {}, read)
      .agent;
}

}  // namespace

TEST_CASE("durations take units") {
  CHECK(read_timeout({"90s", "--x"}) == 90s);
  CHECK(read_timeout({"1.5m", "--x"}) == 90s);
  CHECK(read_limit({"2h", "--x"}) == 2h);
  CHECK(read_limit({"0s", "--x"}) == std::nullopt);
  CHECK(read_grace({"1d", "--x"}) == 24h);
  for (const char* wrong : {"m", "10ms", "-1h", "1h30m", "0m"})
    CHECK_THROWS_WITH(
        read_timeout({wrong, "--x"}),
        fmt::format("--x must be a number of seconds above 0, or like 10m or 2h, not '{}'", wrong));
}

TEST_CASE("every flag can be written with underscores") {
  for (const Flag& flag : all_flags()) {
    std::string spelling(flag.name);
    std::ranges::replace(spelling, '-', '_');
    CHECK(&find_flag(spelling) == &flag);
  }
}

TEST_CASE("an abbreviation that is unique among torchrun's flags keeps its meaning") {
  for (const Flag& flag : all_flags()) {
    for (std::size_t size = 1; size < flag.name.size() && flag.origin == Flag::Origin::torchrun;
         ++size) {
      const std::string_view start = flag.name.substr(0, size);
      const auto rivals = std::ranges::count_if(all_flags(), [&](const Flag& each) {
        return each.origin == Flag::Origin::torchrun && each.name.starts_with(start);
      });
      if (rivals == 1) CHECK(find_flag(start).name == flag.name);
    }
  }
  CHECK_THROWS_AS(find_flag("rdzv"), UsageError);
}

TEST_CASE("the flags of newer torchruns take no abbreviation from an older flag") {
  CHECK(find_flag("log-").name == "log-dir");
  CHECK(find_flag("pr").name == "preload");
  CHECK(find_flag("e").name == "event-log-handler");
  CHECK(find_flag("log_line").name == "log-line-prefix-template");
  CHECK(config_of("--exit-barrier-timeout 0.5").nodes.max == 1);
  CHECK_THROWS_AS(config_of("--exit-barrier-timeout -1"), UsageError);
}

TEST_CASE("the label of teed lines comes from its flag, or from one of two variables") {
  const std::pair<std::string, std::string> pet{"PET_LOG_LINE_PREFIX_TEMPLATE", "b"};
  const std::pair<std::string, std::string> older{"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "c"};
  CHECK(config_of("--log-line-prefix-template a", {pet, older}).output.tee_label == "a");
  CHECK(config_of("", {pet, older}).output.tee_label == "b");
  CHECK(config_of("", {older}).output.tee_label == "c");
}

TEST_CASE("a flag beats its variable, and the last flag wins") {
  CHECK(config_of("", {{"PET_NPROC_PER_NODE", "3"}}).workers == 3);
  CHECK(config_of("--nproc_per_node=2 --nproc 4", {{"PET_NPROC_PER_NODE", "3"}}).workers == 4);
  CHECK(config_of("--nnodes 2 --master-addr a", {{"PET_RDZV_ENDPOINT", "b:1"}})
            .rendezvous.endpoint.text() == "a:29500");
  CHECK(config_of("", {{"PET_STANDALONE", "0"}, {"PET_NNODES", "2"}}).nodes.max == 2);
}

TEST_CASE("only the value that counts is checked") {
  CHECK(config_of("--nnodes x --nnodes 2", {{"PET_NNODES", "y"}}).nodes.max == 2);
  CHECK(config_of("--nnodes 2 --master-port= --node-rank=", {{"PET_MASTER_PORT", "7"}})
            .rendezvous.endpoint.port == 29500);
  CHECK(config_of("--nnodes 2 --rdzv-endpoint a:1 --master-addr b:2").rendezvous.endpoint.host ==
        "a");
  CHECK(config_of("--standalone --node-rank -1").nodes.max == 1);
  CHECK(config_of("--master-port None --rdzv-endpoint a:1").rendezvous.endpoint.port == 1);
  CHECK(parse_command_line({"--nnodes", "x", "--help"}, [](const char*) { return "y"; }).help);
}

TEST_CASE("each flag sets an option of its own, takes the words in its help, and travels whole") {
  const ReadVariable none = [](const char*) { return std::nullopt; };
  std::set<const OptionText*> targets;
  const CommandLine empty;
  for (const Flag& flag : all_flags()) {
    CAPTURE(flag.name);
    if (flag.target.is_at_once) continue;
    CHECK(targets.insert(&flag.target.text(empty)).second);
    if (flag.is_switch() || lowercase(flag.value) != flag.value) continue;
    for (const std::string& word : split(flag.value, '|')) {
      CommandLine on_node;
      for (const GivenOption& given :
           given_options(parse_command_line({"--" + std::string(flag.name), word}, none)))
        set_option(on_node, given.flag->name, given.setting);
      CHECK(flag.target.text(on_node).setting().value == word);
    }
  }
}

TEST_CASE("a mistyped abbreviation gets a suggestion") {
  try {
    find_flag("nprocs");
    FAIL("it was accepted");
  } catch (const UsageError& error) {
    CHECK(contains(error.what(), "--nproc-per-node?"));
  }
}

TEST_CASE("who hosts the server") {
  CHECK(config_of("--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint localhost:0")
            .rendezvous.hosting == Hosting::alone);
  CHECK(config_of("--rdzv-endpoint gpu01:1").rendezvous.hosting == Hosting::alone);
  CHECK(config_of("--nnodes 2 --node-rank 0").rendezvous.hosting == Hosting::always);
  CHECK(config_of("--nnodes 2 --node-rank 1").rendezvous.hosting == Hosting::elsewhere);
  CHECK(config_of("--nnodes 2").rendezvous.hosting == Hosting::if_local);
  CHECK(config_of("--nnodes 2 --rdzv-backend c10d --node-rank 0").rendezvous.hosting ==
        Hosting::if_local);
  CHECK(config_of("--nnodes 2 --rdzv-backend c10d --rdzv-conf is_host=1").rendezvous.hosting ==
        Hosting::always);
}

TEST_CASE("endpoints") {
  const auto text = [](const char* value) { return read_endpoint({value, "--flag"}, 7).text(); };
  CHECK(text("gpu01") == "gpu01:7");
  CHECK(text("[fd00::1]:8") == "[fd00::1]:8");
  CHECK(text("fd00::1") == "[fd00::1]:7");
  for (const char* bad : {":8", "a:", "a:70000", "http://a:8", "10.0.0.256", "[a]:8", "a b"}) {
    CAPTURE(bad);
    CHECK_THROWS_AS(text(bad), UsageError);
  }
}

TEST_CASE("the timeouts of --rdzv-conf") {
  CHECK(config_of("--nnodes 2 --rdzv-conf timeout=7").timeouts.join == 7s);
  CHECK(config_of("--rdzv-conf join_timeout=7 --join-timeout 8").timeouts.join == 8s);
  CHECK(config_of("--rdzv-conf last_call_timeout=0").timeouts.last_call == 0s);
  CHECK(config_of("--rdzv-conf keep_alive_interval=100").timeouts.node == 300s);
  CHECK(config_of("--rdzv-conf keep_alive_interval=1").timeouts.node == 120s);
}

TEST_CASE("seconds") {
  CHECK(read_timeout({"0.25", "--flag"}) == 250ms);
  CHECK(read_timeout({"inf", "--flag"}) > 24h * 365);
  for (const char* bad : {"nan", "-1", "0", "5x", ""}) {
    CHECK_THROWS_AS(read_timeout({bad, "--flag"}), UsageError);
  }
}

TEST_CASE("a doubled comma in a filter is a comma") {
  CHECK(read_texts({"a,,b,c", "--flag"}) == std::vector<std::string>{"a,b", "c"});
}

}  // namespace ddprun::test
