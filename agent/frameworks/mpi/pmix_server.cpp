#include "agent/frameworks/mpi/pmix_server.hpp"

#include <dlfcn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "agent/frameworks/mpi/libpmix.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::mpi {
namespace serving {
namespace {

using pmix::Info;
using pmix::Process;
using pmix::Status;
using pmix::Type;

struct Request {
  pmix::DoneWithData done = nullptr;
  void* context = nullptr;

  void complete(Status status, const std::string& bytes) const {
    auto* const kept = new std::string(bytes);  // libpmix reads it later, on its own thread
    done(
        status, kept->data(), kept->size(), context,
        [](void* text) { delete static_cast<std::string*>(text); }, kept);
  }
};

// libpmix's callbacks take no context.
struct State {
  void* library = nullptr;
  std::size_t world_size = 0;
  std::mutex turn;
  std::deque<Request> fences;
  std::multimap<int, Request> gets;
};

State& state() {
  static State only;
  return only;
}

template <class... Arguments>
Status call(const char* name, Arguments... arguments) {
  void* const function = dlsym(state().library, name);
  if (function == nullptr) return pmix::not_supported;
  return reinterpret_cast<Status (*)(Arguments...)>(function)(arguments...);
}

void require(Status status, std::string_view what) {
  if (status != pmix::success && status != pmix::already_done)
    throw std::runtime_error(fmt::format("libpmix could not {}: its error {}", what, status));
}

// Older releases do not wait by themselves.
template <class... Arguments>
Status call_and_wait(const char* name, Arguments... arguments) {
  std::promise<Status> outcome;
  const pmix::Done done = [](Status status, void* promise) {
    static_cast<std::promise<Status>*>(promise)->set_value(status);
  };
  std::future<Status> future = outcome.get_future();
  const Status status = call(name, arguments..., done, static_cast<void*>(&outcome));
  return status == pmix::success ? future.get() : status;
}

void tell(std::string_view word, std::uint32_t number, std::string_view bytes = "", int code = 0) {
  const std::string line = fmt::format("{} {} {} {}\n", word, number, to_hex(bytes), code);
  static std::mutex whole_lines;
  const std::scoped_lock mine(whole_lines);
  send(STDIN_FILENO, line.data(), line.size(), MSG_NOSIGNAL);
}

Status on_connected(const Process* process, void* /*object*/, pmix::Done /*done*/, void* /*data*/) {
  tell("joined", process->rank);
  // This is answered once the rank has committed. Other nodes ask for it if no fence carries it.
  const pmix::DataOfRank post = [](Status status, char* data, std::size_t size, void* rank) {
    const std::unique_ptr<std::uint32_t> owned(static_cast<std::uint32_t*>(rank));
    if (status == pmix::success) tell("has", *owned, {data, size});
  };
  call("PMIx_server_dmodex_request", process, post,
       static_cast<void*>(new std::uint32_t(process->rank)));
  return pmix::already_done;
}

Status on_fence(const Process* members, std::size_t count, const Info* /*info*/,
                std::size_t /*infos*/, char* data, std::size_t size, pmix::DoneWithData done,
                void* context) {
  if (count != state().world_size && (count != 1 || members->rank != pmix::all_ranks))
    return pmix::not_supported;
  const std::scoped_lock mine(state().turn);
  state().fences.push_back({done, context});
  tell("fence", 0, {data, size});
  return pmix::success;
}

Status on_get(const Process* process, const Info* /*info*/, std::size_t /*infos*/,
              pmix::DoneWithData done, void* context) {
  if (process->rank >= state().world_size) return pmix::not_found;
  const std::scoped_lock mine(state().turn);
  state().gets.insert({static_cast<int>(process->rank), {done, context}});
  tell("get", process->rank);
  return pmix::success;
}

// Open MPI 5 prints its errors through this.
void on_log(const Process* process, const Info* entries, std::size_t count, const Info* /*info*/,
            std::size_t /*infos*/, pmix::Done done, void* context) {
  for (const Info& entry : std::span(entries, count)) {
    const char* text = nullptr;
    if (entry.type == Type::text)
      std::memcpy(static_cast<void*>(&text), entry.value.data(), sizeof(text));
    if (text != nullptr) tell("complained", process->rank, text);
  }
  // Some releases hold a lock here that the callback takes.
  if (done != nullptr) std::thread(done, pmix::success, context).detach();
}

pmix::Host callbacks() {
  return {.connected = on_connected,
          .finalized =
              [](const Process* process, auto...) {
                tell("finalized", process->rank);
                return pmix::already_done;
              },
          .abort =
              [](const Process* process, void*, int code, const char* message, auto...) {
                // Unanswered, the rank stays, and its peers see no failure of their own.
                tell("aborted", process->rank, message == nullptr ? "" : message, code);
                return pmix::success;
              },
          .fence = on_fence,
          .get = on_get,
          .spawn =
              [](const Process* process, auto...) {
                tell("unserved", process->rank, "MPI_Comm_spawn");
                return pmix::success;
              },
          .log = on_log,
          // With this set, libpmix removes the shared memory that a killed rank had registered.
          .control = [](auto...) { return pmix::not_supported; }};
}

// A list of attributes, and the memory that they point to.
class Attributes {
 public:
  template <class Value>
  Attributes& add(std::string_view key, Type type, Value value) {
    Info& info = list_.emplace_back(Info{.type = type});
    key.copy(info.key.data(), info.key.size() - 1);
    std::memcpy(info.value.data(), static_cast<const void*>(&value), sizeof(Value));
    return *this;
  }
  Attributes& count(std::string_view key, int value) { return add(key, Type::uint32, value); }
  Attributes& text(std::string_view key, std::string value) {
    return add(key, Type::text, texts_.emplace_back(std::move(value)).c_str());
  }
  void group(std::string_view key, Attributes members) {
    const Attributes& kept = groups_.emplace_back(std::move(members));
    add(key, Type::array, &arrays_.emplace_back(pmix::Array{Type::info, kept.size(), kept.data()}));
  }

  const Info* data() const { return list_.data(); }
  std::size_t size() const { return list_.size(); }

 private:
  std::vector<Info> list_;
  std::list<std::string> texts_;
  std::list<Attributes> groups_;
  std::list<pmix::Array> arrays_;
};

Attributes describe_world(const PmixServerOptions& options) {
  const std::vector<int>& bounds = options.bounds;
  const int nodes = static_cast<int>(bounds.size()) - 1;
  Attributes world;
  std::vector<std::string> neighbours;
  for (int node = 0; node < nodes; ++node) {
    const bool is_here = node == options.node_rank;
    for (int rank = bounds[node]; rank < bounds[node + 1]; ++rank) {
      const auto local_rank = static_cast<std::uint16_t>(rank - bounds[node]);
      Attributes process;
      process.add("pmix.rank", Type::rank, rank)
          .add("pmix.grank", Type::rank, rank)
          .add("pmix.lrank", Type::uint16, local_rank)
          .add("pmix.nrank", Type::uint16, local_rank)
          .count("pmix.appnum", 0)
          .count("pmix.nodeid", node)
          .text("pmix.hname", is_here ? options.host : fmt::format("ddprun-node-{}", node));
      world.group("pmix.pdata", std::move(process));
      if (is_here) neighbours.push_back(std::to_string(rank));
    }
  }
  for (const char* key : {"pmix.univ.size", "pmix.job.size", "pmix.max.size"})
    world.count(key, bounds.back());
  world.text("pmix.jobid", options.world)
      .count("pmix.job.napps", 1)
      .count("pmix.num.nodes", nodes)
      .count("pmix.local.size", static_cast<int>(neighbours.size()))
      .text("pmix.lpeers", join(neighbours, ","))
      .add("pmix.lldr", Type::rank, bounds[options.node_rank])
      .text("pmix.tmpdir", options.directory)
      .text("pmix.nsdir", options.directory)
      .add("pmix.tdir.rmclean", Type::flag, true);
  return world;
}

// Returns the port that libpmix listens on.
int start(const PmixServerOptions& options) {
  for (const std::string& path : {options.library, std::string("libpmix.so.2")}) {
    if (state().library == nullptr && !path.empty())
      state().library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  }
  if (state().library == nullptr) throw std::runtime_error(dlerror());
  state().world_size = options.bounds.back();

  static pmix::Host host = callbacks();
  Attributes server;
  server.text("pmix.srvr.tmpdir", options.directory)
      .text("pmix.sys.tmpdir", options.directory)
      .text("pmix.srv.nspace", "ddprun")
      .add("pmix.srv.rank", Type::rank, 0)
      .text("pmix.hname", options.host);
  require(call("PMIx_server_init", &host, server.data(), server.size()), "start a server");

  const int first = options.bounds[options.node_rank];
  const int end = options.bounds[options.node_rank + 1];
  Process process;
  options.world.copy(process.world.data(), process.world.size() - 1);
  const Attributes world = describe_world(options);
  require(call_and_wait("PMIx_server_register_nspace", process.world.data(), end - first,
                        world.data(), world.size()),
          "take the job");
  for (process.rank = first; std::cmp_less(process.rank, end); ++process.rank) {
    require(call_and_wait("PMIx_server_register_client", &process, geteuid(), getegid(),
                          static_cast<void*>(nullptr)),
            "take a rank");
  }
  process.rank = first;
  char** variables = nullptr;
  require(call("PMIx_server_setup_fork", &process, &variables), "give its address");
  for (char* const* each = variables; each != nullptr && *each != nullptr; ++each) {
    const std::string_view text = *each;
    if (text.starts_with("PMIX_SERVER_URI") && contains(text, "tcp4://"))
      return parse_number<int>(text.substr(text.rfind(':') + 1)).value_or(0);
  }
  throw std::runtime_error("libpmix does not listen on TCP");
}

void take(const std::string& line) {
  const std::vector<std::string> words = split(trim(line), ' ');
  const std::string bytes = from_hex(words.size() > 2 ? words[2] : "").value_or("");
  const std::scoped_lock mine(state().turn);
  if (words.at(0) == "fence") {
    state().fences.front().complete(pmix::success, bytes);
    state().fences.pop_front();
    return;
  }
  while (const auto get = state().gets.extract(std::stoi(words.at(1))))
    get.mapped().complete(bytes.empty() ? pmix::not_found : pmix::success, bytes);
}

}  // namespace
}  // namespace serving

std::vector<std::string> PmixServerOptions::words() const {
  std::vector<std::string> all{"ddprun",  std::string(pmix_server_word), library, world, host,
                               directory, std::to_string(node_rank)};
  for (const int bound : bounds) all.push_back(std::to_string(bound));
  return all;
}

int run_pmix_server(const std::vector<std::string>& words) {
  // A scheduler signals every process of a job, and the ranks still need this one to finalize.
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE})
    std::ignore = std::signal(signal, SIG_IGN);
  try {
    PmixServerOptions options{words.at(0), words.at(1), words.at(2), words.at(3),
                              std::stoi(words.at(4))};
    for (std::size_t at = 5; at < words.size(); ++at)
      options.bounds.push_back(std::stoi(words[at]));
    serving::tell("ready", serving::start(options));
  } catch (const std::exception& error) {
    serving::tell("failed", 0, error.what());
    _exit(1);
  }
  char* line = nullptr;
  for (std::size_t room = 0; getline(&line, &room, stdin) > 0 && std::strchr(line, '\n');)
    serving::take(line);
  alarm(1);  // it can hang over a rank that was killed
  serving::call("PMIx_server_finalize");
  _exit(0);
}

}  // namespace ddprun::mpi
