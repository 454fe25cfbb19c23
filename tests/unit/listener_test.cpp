#include <unistd.h>

#include <memory>
#include <string>
#include <vector>

#include "catch.hpp"
#include "rendezvous/net/local_socket.hpp"
#include "rendezvous/net/sockets.hpp"

namespace ddprun::net {
namespace {

TEST_CASE("a latecomer is accepted before the crowd ahead of it has been heard") {
  constexpr std::size_t crowd = 400;  // both ends fit in the usual 1,024 descriptors
  const std::string name = "ddprun-listener-test-" + std::to_string(getpid());
  EventLoop loop;
  const auto listener = Listener::local(loop, name);
  std::vector<UniqueFd> callers;
  const auto call = [&] {
    callers.push_back(connect_local(name));
    REQUIRE(write(callers.back().get(), "x", 1) == 1);
  };

  std::size_t heard = 0;
  std::vector<std::unique_ptr<Stream>> accepted;
  const auto hear = [&](std::string_view) {
    if (++heard == 1) call();
  };
  listener->accept([&](std::unique_ptr<Stream> stream) {
    stream->read({.on_data = hear, .on_closed = [](const std::string&) {}});
    accepted.push_back(std::move(stream));
    if (accepted.size() > crowd) loop.stop();
  });
  while (callers.size() < crowd) call();
  loop.run();

  CHECK(heard < crowd / 2);
}

}  // namespace
}  // namespace ddprun::net
