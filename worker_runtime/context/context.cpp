#include "worker_runtime/context/context.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <typeinfo>

#include <fmt/core.h>

#include "rendezvous/protocol/text.hpp"
#include "worker_runtime/context/backend_loader.hpp"

namespace ddprun::runtime {
namespace {

// Ranks may reach their first exchange far apart, after loading data from a slow disk.
constexpr Duration start_up_timeout = 600s;

std::string current_exception_type() {
  const char* const mangled = abi::__cxa_current_exception_type()->name();
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : mangled;
}

protocol::WorkerError describe_current_exception() {
  constexpr std::size_t longest = 4000;
  protocol::WorkerError described;
  try {
    throw;
  } catch (const Error& error) {
    described = {.summary = error.what(), .blame = error.blame(), .exit_code = error.exit_code()};
  } catch (const std::exception& error) {
    described.summary = fmt::format("{}: {}", current_exception_type(), error.what());
  } catch (...) {
    described.summary = "an exception of type " + current_exception_type();
  }
  described.summary.resize(std::min(described.summary.size(), longest));
  described.lines = split(described.summary, '\n');
  return described;
}

}  // namespace

Context::Context(Placement placement)
    : placement_(std::move(placement)), agent_(placement_, start_up_timeout) {}

Backend& Context::connect(Duration timeout) {
  if (backend_) return *backend_;
  require_same("back end", backend_name(),
               "either every node needs enough GPUs, or all must run with --device cpu");
  return backend_.emplace(open_backend({&placement_, &agent_, timeout}));
}

// Both sides look, so that a rank 0 that finds nothing wrong does not run ahead into another error.
void Context::require_same(const std::string& what, const std::string& value,
                           const std::string& advice) {
  if (world_size() == 1) return;
  agent_.post(what, value);
  const int first = rank() == 0 ? 1 : 0;
  const int last = rank() == 0 ? world_size() - 1 : 0;
  for (int other = first; other <= last; ++other) {
    const std::string theirs = agent_.fetch(other, what);
    if (theirs == value) continue;
    throw Error(fmt::format("ranks disagree on the {}: rank 0 has {}, but rank {} has {}; {}", what,
                            rank() == 0 ? value : theirs, std::max(rank(), other),
                            rank() == 0 ? theirs : value, advice),
                Blame::mismatch);
  }
}

int run_worker(const std::function<void(Context&)>& body) {
  // Outside the try block: peers must not see our connections close before the agent knows why.
  std::optional<Context> context;
  try {
    body(context.emplace(read_placement()));
    context->agent_.tell(protocol::Leaving{});
    return 0;
  } catch (...) {
    const protocol::WorkerError error = describe_current_exception();
    std::fflush(nullptr);
    // The verdict says it once for all ranks, unless a wrapper keeps the failure from the agent.
    const bool is_unwrapped = getsid(0) == getpid();
    if (!context || !context->agent_.tell(protocol::Failing{error}) || !is_unwrapped) {
      std::fputs(fmt::format("error: {}\n", error.summary).c_str(), stderr);
    }
    // Tearing down a communicator with a collective in flight can block for ever.
    std::_Exit(error.exit_code);
  }
}

}  // namespace ddprun::runtime
