#include "agent/frameworks/mpi/service.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "agent/frameworks/mpi/layout.hpp"
#include "rendezvous/base/text.hpp"

namespace ddprun::mpi {
namespace {

constexpr std::size_t longest_pmi_line = std::size_t{64} << 10;
constexpr const char* addresses_key = "pmix/addresses";

}  // namespace

Service::Service(net::EventLoop& loop, Node node)
    : loop_(loop), node_(std::move(node)), listener_(net::Listener::tcp(loop, "127.0.0.1", 0)) {
  listener_->accept([this](std::unique_ptr<net::Stream> stream) {
    if (!stream->is_own_user_on_this_machine()) return;
    clients_.remove_if([](const Client& each) { return !each.stream; });
    Client& client = clients_.emplace_back(Client{std::move(stream)});
    client.stream->read(
        {.on_data = [this, &client](std::string_view bytes) { on_data(client, bytes); },
         .on_closed = [&client](auto&) { client = {}; }});
  });
}

// MPICH removes its shared memory only in MPI_Finalize, so each failed attempt would leave some.
Service::~Service() {
  for (const std::string& path : leftovers_) unlink(path.c_str());
}

void Service::on_data(Client& client, std::string_view bytes) {
  // PMIx begins with a header of all ones, and PMI-1 with "cmd=".
  if (!client.rank && client.unread.empty() && bytes.starts_with('\xff')) {
    pass_to_pmix(client, bytes);
    return;
  }
  if (!client.rank && client.unread.empty() && !bytes.starts_with('c')) {
    client = {};
    return;
  }
  if (!pmi_) {
    leftovers_ = mpich_shared_memory(node_.assignment);
    for (const std::string& path : leftovers_) node_.on_leftover(path);
  }
  Pmi& pmi = pmi_ ? *pmi_ : pmi_.emplace(node_.assignment);
  bool is_garbled = false;
  for (const std::string& line : take_lines(client.unread, bytes)) {
    const Pmi::Answer answer = pmi.answer(client.rank, line);
    is_garbled = is_garbled || answer.is_garbled;
    if (answer.event) tell(client, *answer.event);
    if (!answer.reply.empty()) client.stream->write(answer.reply);
    if (answer.enters_barrier) enter_barrier(client);
  }
  if (is_garbled || client.unread.size() > longest_pmi_line) client = {};
}

void Service::tell(Client& client, const RankEvent& event) {
  client.has_finalized = client.has_finalized || event.kind == RankEvent::Kind::finalized;
  const auto is_that_rank = [&](const Client& each) {
    return each.rank == event.rank && !each.has_finalized;
  };
  if (event.kind == RankEvent::Kind::joined && std::ranges::count_if(clients_, is_that_rank) > 1) {
    node_.on_event({RankEvent::Kind::unserved, event.rank, 0, "two processes in one rank"});
  } else {
    node_.on_event(event);
  }
}

void Service::enter_barrier(Client& client) {
  client.is_in_barrier = true;
  const auto entered = std::ranges::count(clients_, true, &Client::is_in_barrier);
  if (!pmi_ || entered != node_.assignment.workers) return;
  begin_exchange(pmi_->take_new_values(), [this, &pmi = *pmi_](const std::string& values) {
    pmi.merge(values);
    for (Client& each : clients_) {
      if (std::exchange(each.is_in_barrier, false)) each.stream->write(Pmi::barrier_reply);
    }
  });
}

void Service::pass_to_pmix(Client& client, std::string_view bytes) {
  const protocol::Assignment& own = node_.assignment;
  if (!pmix_) {
    pmix_.emplace(
        loop_,
        PmixServerOptions{"", world_name(own), node_.host, node_.directory, own.node_rank,
                          rank_bounds(own.layout)},
        node_.processes(),
        PmixLink::Handlers{
            .on_event = node_.on_event,
            .on_fence =
                [this](std::string own_bytes) {
                  begin_exchange(std::move(own_bytes), [this](const std::string& all) {
                    if (pmix_) pmix_->end_fence(all);
                  });
                },
            .on_addresses =
                [this, is_alone = own.node_count == 1](int rank, const std::string& addresses) {
                  if (!is_alone && 2 * addresses.size() <= protocol::max_posting_hex_bytes)
                    node_.emit(protocol::Posting{rank, addresses_key, to_hex(addresses)});
                },
            .on_get = [this](int rank) { node_.emit(protocol::Lookup{rank, addresses_key}); }});
  }
  pmix_->pass_on(std::move(client.stream), bytes);
}

void Service::begin_exchange(std::string bytes, std::function<void(const std::string&)> done) {
  const protocol::Assignment& own = node_.assignment;
  if (!allgather_) allgather_.emplace("mpi", rank_bounds(own.layout), own.first_rank);
  exchanges_.push_back({std::move(bytes), std::move(done)});
  if (exchanges_.size() == 1) carry_out(allgather_->begin(std::move(exchanges_.front().bytes)));
}

void Service::carry_out(Allgather::Step step) {
  for (protocol::Posting& posting : step.postings) node_.emit(std::move(posting));
  for (protocol::Lookup& lookup : step.lookups) node_.emit(std::move(lookup));
  if (step.exited_rank) node_.on_event({RankEvent::Kind::missed, *step.exited_rank});
  if (!step.result) return;
  exchanges_.front().done(*step.result);
  exchanges_.pop_front();
  if (allgather_ && !exchanges_.empty())
    carry_out(allgather_->begin(std::move(exchanges_.front().bytes)));
}

void Service::deliver(const protocol::Posting& posting) {
  if (pmix_ && posting.key == addresses_key)
    pmix_->give_addresses(posting.rank, posting.value.value_or(""));
  if (allgather_) carry_out(allgather_->take(posting));
}

void Service::catch_up() {
  for (const Client& client : clients_) {
    if (client.stream) client.stream->read_now();
  }
  if (pmix_) pmix_->catch_up();
}

}  // namespace ddprun::mpi
