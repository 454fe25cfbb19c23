#include "catch.hpp"
#include "fuzz/damage.hpp"
#include "fuzz/targets.hpp"
#include "seeds.hpp"

namespace ddprun::fuzz {

TEST_CASE("a parser reads or refuses damaged input, and does nothing else") {
  const auto all = test::seeds(1500);
  for (const Target& target : all_targets()) {
    INFO(target.name);
    int accepted = 0;
    for (const int seed : all) {
      test::Dice dice(seed);
      std::string input = target.examples[seed % target.examples.size()];
      for (int changes = dice.below(4); changes > 0; --changes) input = damaged(input, dice);
      INFO("seed " << seed << ":\n" << input);
      REQUIRE_NOTHROW(accepted += static_cast<int>(target.run(input)));
    }
    // Otherwise the examples are out of date, and prove little.
    CHECK(accepted >= std::ssize(all) / 20);
  }
}

}  // namespace ddprun::fuzz
