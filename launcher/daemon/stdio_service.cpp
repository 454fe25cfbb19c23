#include "launcher/daemon/stdio_service.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <utility>

#include "agent/process/signals.hpp"
#include "launcher/system/atomic_file.hpp"
#include "rendezvous/base/descriptors.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {
namespace {

// sshd and srun give pipes, and the service needs a socket.
void copy_in_background(int from, int to) {
  const auto ends = std::make_shared<std::pair<UniqueFd, UniqueFd>>(duplicate(from), duplicate(to));
  net::run_on_thread([ends] {
    std::array<char, 65536> buffer;
    ssize_t size = 0;
    do {
      size = read(ends->first.get(), buffer.data(), buffer.size());
    } while (size > 0 && write_all(ends->second, {buffer.data(), static_cast<std::size_t>(size)}));
    for (const UniqueFd* end : {&ends->first, &ends->second}) shutdown(end->get(), SHUT_RDWR);
  });
}

}  // namespace

// A session may outlast its client, to end a job that was meant to end with it.
void serve_on_stdio(const JobService::Setup& setup) {
  survive_failed_writes();
  net::EventLoop loop;
  JobService service(loop, setup);
  auto [stream, end] = net::Stream::to_descriptor(loop);
  copy_in_background(STDIN_FILENO, end.get());
  copy_in_background(end.get(), STDOUT_FILENO);
  service.serve(std::move(stream), {});
  net::Timer timer(loop);
  const net::Callback check = [&] {
    if (service.session_count() == 0) loop.stop();
    timer.after(20ms, check);
  };
  timer.after(0s, check);
  loop.run();
}

}  // namespace ddprun
