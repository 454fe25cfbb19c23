#include "agent/frameworks/mpi/pmi.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "agent/frameworks/mpi/allgather.hpp"
#include "agent/frameworks/mpi/layout.hpp"
#include "agent/observe/native_calls.hpp"
#include "catch.hpp"
#include "rendezvous/analysis/hangs/stall.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/coordinator/key_value_store.hpp"

namespace ddprun::test {
namespace {

// Nodes whose exchanges go through the server's real store.
struct Exchanging {
  explicit Exchanging(const std::vector<protocol::NodeRun>& layout)
      : bounds(mpi::rank_bounds(layout)) {
    for (std::size_t node = 0; node + 1 < bounds.size(); ++node)
      nodes.emplace_back("mpi", bounds, bounds[node]);
  }

  void deliver(const std::vector<KeyValueStore::Reply>& replies) {
    for (const KeyValueStore::Reply& reply : replies) {
      for (const int node : reply.nodes) carry_out(node, nodes[node].take(reply.posting));
    }
  }

  void carry_out(int node, const mpi::Allgather::Step& step) {
    if (step.result) results[node] = *step.result;
    if (step.exited_rank) missed[node] = *step.exited_rank;
    for (const protocol::Posting& posting : step.postings) {
      REQUIRE(posting.value.value_or("").size() <= protocol::max_posting_hex_bytes);
      deliver(store.post(posting));
    }
    for (const protocol::Lookup& lookup : step.lookups) deliver(store.look_up(lookup, node));
  }

  std::vector<int> bounds;
  std::vector<mpi::Allgather> nodes;
  KeyValueStore store;
  std::map<int, std::string> results;
  std::map<int, int> missed;
};

struct SeenRank {
  std::string call;
  NativeCall kind = NativeCall::none;
  Duration idle_for = 60s;
  Duration dormant_for = 60s;
};

struct NativeWaits {
  explicit NativeWaits(const std::vector<SeenRank>& ranks)
      : nodes{{0, "gpu01", 0, static_cast<int>(ranks.size())}} {
    std::vector<RankSnapshot>& seen = nodes[0].snapshots.emplace().ranks;
    for (const SeenRank& rank : ranks) {
      seen.push_back({.rank = static_cast<int>(seen.size()),
                      .activity = Activity::computing,
                      .still_for = rank.idle_for,
                      .position = {.call = rank.call, .native_call = rank.kind},
                      .idle_for = rank.idle_for,
                      .dormant_for = rank.dormant_for});
    }
  }

  // "certain 1", "guess " or "nothing".
  std::string finding() const {
    const JobSnapshot job(nodes);
    const std::optional<Stall> stall = find_stall(job, 60s);
    if (!stall) return "nothing";
    return (stall->is_certain() ? "certain " : "guess ") + stall->cause().ranks;
  }

  std::vector<NodeEvidence> nodes;
};

}  // namespace

TEST_CASE("uneven nodes are described to MPI in runs") {
  CHECK(mpi::process_mapping({{2, 4}, {1, 8}}) == "(vector,(0,2,4),(2,1,8))");
  CHECK(mpi::rank_bounds({{2, 4}, {1, 8}}) == std::vector{0, 4, 8, 16});
}

TEST_CASE("an exchange gives every node all bytes, of any size, once the last has entered") {
  const std::size_t chunk = protocol::max_posting_hex_bytes / 2 - 1;
  Exchanging job({{2, 3}, {1, 1}});
  std::vector<int> order{0, 1, 2};
  for (const std::size_t size : {0UL, 1UL, chunk - 1, chunk, chunk + 1, 2 * chunk}) {
    job.results.clear();
    for (const int node : order) {
      CHECK(job.results.empty());
      job.carry_out(node, job.nodes[node].begin(std::string(size, static_cast<char>('a' + node))));
    }
    REQUIRE(job.results.size() == 3);
    for (const int node : order) {
      CHECK((job.results[node] == job.results[0]));
      CHECK(std::cmp_equal(std::ranges::count(job.results[0], 'a' + node), size));
    }
    std::ranges::next_permutation(order);
  }
}

TEST_CASE("an exchange tells of a node whose first rank has exited") {
  Exchanging job({{2, 3}});
  job.carry_out(0, job.nodes[0].begin("x"));
  job.deliver(job.store.rank_finished(3));
  CHECK(job.missed == std::map<int, int>{{0, 3}});
}

TEST_CASE("PMI values reach another node whole, and only this node's ranks are greeted") {
  mpi::Pmi here({.first_rank = 2, .workers = 2, .world_size = 4, .layout = {{2, 2}}});
  mpi::Pmi there({.first_rank = 0, .workers = 2, .world_size = 4, .layout = {{2, 2}}});
  std::optional<int> rank;
  for (const char* line : {"cmd=initack pmiid=1", "cmd=initack pmiid=4", "cmd=get key=a", "="})
    CHECK(here.answer(rank, line).is_garbled);
  CHECK(contains(here.answer(rank, "cmd=initack pmiid=3").reply, "rank=3\n"));
  here.answer(rank, "cmd=put kvsname=k key=a value=b=c d");
  CHECK(contains(there.answer(rank, "cmd=get kvsname=k key=a").reply, "rc=-1"));
  there.merge(here.take_new_values());
  CHECK(there.answer(rank, "cmd=get kvsname=k key=a").reply.ends_with(" value=b=c d\n"));
  CHECK(here.take_new_values().empty());
}

TEST_CASE("what PMI-1 cannot do is refused by name") {
  mpi::Pmi pmi({.layout = {{1, 1}}});
  for (const auto& [line, name] : {std::pair("cmd=init pmi_version=2 pmi_subversion=0", "PMI-2"),
                                   {"mcmd=spawn", "MPI_Comm_spawn"},
                                   {"cmd=lookup_name service=x", "the PMI request lookup_name"}}) {
    std::optional<int> rank = 0;
    const mpi::RankEvent event = pmi.answer(rank, line).event.value_or(mpi::RankEvent());
    CHECK((event.kind == mpi::RankEvent::Kind::unserved && event.text == name));
  }
}

TEST_CASE("a native stack shows the call of MPI or JAX that is innermost") {
  const auto name = [](std::uint64_t address) { return address == 3 ? "PMPI_Allreduce" : ""; };
  const SeenCall fortran = call_in({{1, "a.out"}, {2, "libmpifort.so"}, {3, "libmpi.so"}}, name);
  CHECK((fortran.name == "MPI_Allreduce" && fortran.kind == NativeCall::collective));
  CHECK(call_in({{9, "a.out"}, {3, "libmpi.so"}}, name).site != fortran.site);
  CHECK(call_in({{1, "a.out"}, {2, "libmpi.so"}}, name).name == "an MPI call");
  CHECK(call_in({{1, "python3"}, {2, "libjax_common.so"}, {4, "libc.so.6"}}, name).name ==
        "a JAX call");
  CHECK(call_in({{2, "libjax_common.so"}, {1, "python3"}}, name).kind == NativeCall::none);
}

TEST_CASE("waits in uncounted calls end a job only if no healthy job could look so") {
  const SeenRank reduces{"MPI_Allreduce", NativeCall::collective};
  const SeenRank receives{"MPI_Recv", NativeCall::receive};
  const SeenRank sends{"MPI_Send", NativeCall::other};
  const SeenRank sleeps;
  const SeenRank works{.idle_for = 0s};
  CHECK(NativeWaits({reduces, sleeps, reduces}).finding() == "certain 1");
  CHECK(NativeWaits({reduces, receives, reduces}).finding() == "certain 1");
  CHECK(NativeWaits({receives, receives}).finding() == "certain ");
  CHECK(NativeWaits({reduces, works}).finding() == "guess 1");
  CHECK(NativeWaits({reduces, {.dormant_for = 0s}}).finding() == "guess 1");
  CHECK(NativeWaits({reduces, reduces}).finding() == "guess ");
  CHECK(NativeWaits({sends, receives}).finding() == "guess ");
  CHECK(NativeWaits({receives, works, sleeps}).finding() == "nothing");
  CHECK(NativeWaits({reduces, {.idle_for = 40s}}).finding() == "nothing");
}

}  // namespace ddprun::test
