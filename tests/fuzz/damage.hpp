#pragma once

#include <string>

#include "dice.hpp"

namespace ddprun::fuzz {

// One random change. Most keep a text's syntax, so that what lies behind its parser is reached.
std::string damaged(std::string text, test::Dice& dice);

}  // namespace ddprun::fuzz
