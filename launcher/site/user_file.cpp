#include "launcher/site/user_file.hpp"

#include <fcntl.h>

#include <array>

#include <fmt/core.h>

#include "launcher/cli/usage_error.hpp"
#include "rendezvous/protocol/text.hpp"
#include "rendezvous/protocol/unique_fd.hpp"

namespace ddprun {

std::string read_user_file(const Setting& setting) {
  constexpr std::size_t largest = std::size_t{16} << 20;
  const auto failure = [&](const std::string& why) {
    return UsageError(fmt::format("{} cannot read '{}': {}", setting.source, setting.value, why));
  };
  const UniqueFd file(open(setting.value.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) throw failure(error_text(errno));
  std::string bytes;
  std::array<char, 65536> buffer;
  while (bytes.size() <= largest) {
    const ssize_t size = read(file.get(), buffer.data(), buffer.size());
    if (size < 0) throw failure(error_text(errno));
    if (size == 0) return bytes;
    bytes.append(buffer.data(), size);
  }
  throw failure("it is over 16 MiB");
}

}  // namespace ddprun
