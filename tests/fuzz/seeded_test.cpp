#include <algorithm>

#include "catch.hpp"
#include "fuzz/damage.hpp"
#include "fuzz/targets.hpp"

namespace ddprun::fuzz {

TEST_CASE("a parser reads or refuses damaged input, and does nothing else") {
  constexpr int rounds = 1500;
  for (const Target& target : all_targets()) {
    INFO(target.name);
    test::Dice dice(1);
    int accepted = 0;
    for (int round = 0; round < rounds; ++round) {
      std::string input = target.examples[round % target.examples.size()];
      for (int changes = dice.below(4); changes > 0; --changes) input = damaged(input, dice);
      INFO(input);
      REQUIRE_NOTHROW(accepted += static_cast<int>(target.run(input)));
    }
    // Otherwise the examples are out of date, and prove little.
    CHECK(accepted > rounds / 20);
  }
}

}  // namespace ddprun::fuzz
