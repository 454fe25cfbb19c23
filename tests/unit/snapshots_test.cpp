#include <csignal>

#include "agent/snapshots/dcp_metadata.hpp"
#include "agent/snapshots/leader.hpp"
#include "agent/snapshots/piece_store.hpp"
#include "agent/snapshots/retention.hpp"
#include "catch.hpp"

namespace ddprun::test {
namespace {

namespace snap = snapshots;

snap::Id id_at(std::int64_t step, int generation = 1) { return {generation, step, "aabbccdd"}; }

snap::Holding in_memory(const snap::Id& id, const std::vector<int>& ranks) {
  return {id, 2, RankSet::of(ranks)};
}

snap::Holding on_disk(const snap::Id& id, const std::vector<int>& ranks, bool is_sealed = true) {
  return {id, 2, RankSet::of(ranks), true, is_sealed};
}

// A leader of two nodes with a rank each.
struct LedPair {
  using Orders = std::vector<snap::Leader::Order>;

  Orders meet(std::vector<snap::Holding> first, std::vector<snap::Holding> second,
              std::optional<std::int64_t> distrusted = {}) {
    const Orders early = say(0, snap::Inventory{0, 0, 1, "a", {"a", 1}, std::move(first)});
    CHECK(early.empty());
    return say(1, snap::Inventory{1, 1, 1, "b", {"b", 1}, std::move(second), "", distrusted});
  }

  Orders say(int node, const snap::Message& message) { return leader.step(node, message, now); }

  TimePoint now;
  snap::Leader leader{2, "00112233", true, now};
};

template <class Order>
Order to_both(const LedPair::Orders& orders) {
  REQUIRE(orders.size() == 2);
  REQUIRE(std::holds_alternative<Order>(orders.front().message));
  return std::get<Order>(orders.front().message);
}

}  // namespace

TEST_CASE("a job resumes from the newest step that every rank has") {
  const auto begin = to_both<snap::Begin>(LedPair().meet(
      {in_memory(id_at(8), {0}), in_memory(id_at(12), {0})}, {in_memory(id_at(8), {1})}));
  CHECK(begin.resumed == id_at(8));
  CHECK(begin.source == snap::Begin::Source::memory);
  CHECK(begin.generation.generation == 2);
  CHECK(begin.buddy == net::Endpoint{"b", 1});
}

TEST_CASE("pieces of two attempts never mix, and a cut-off node's later steps do not count") {
  const snap::Id other{1, 8, "ffffffff"};
  CHECK(to_both<snap::Begin>(LedPair().meet({in_memory(id_at(8), {0})}, {in_memory(other, {1})}))
            .lost_some);
  const std::vector both{in_memory(id_at(900), {0, 1}), in_memory(id_at(20, 2), {0, 1})};
  CHECK(to_both<snap::Begin>(LedPair().meet(both, both)).resumed == id_at(20, 2));
}

TEST_CASE("a piece comes from a copy, else from disk, else the snapshot gives way") {
  LedPair job;
  auto orders = job.meet({in_memory(id_at(8), {0, 1}), in_memory(id_at(4), {0})},
                         {on_disk(id_at(8), {1}), in_memory(id_at(4), {1})});
  REQUIRE(orders.size() == 1);
  CHECK(orders.front().node == 0);
  orders = job.say(0, snap::Sent{id_at(8), 1, 1, "it had to make room"});
  REQUIRE(orders.size() == 1);
  CHECK(orders.front().node == 1);
  const auto begin = to_both<snap::Begin>(job.say(1, snap::Sent{id_at(8), 1, 1, "it is damaged"}));
  CHECK(begin.resumed == id_at(4));
  CHECK(begin.damage == "the snapshot of step 8 cannot be used: on b, it is damaged");
}

TEST_CASE("a job starts afresh only if that loses nothing that was once whole on disk") {
  const auto refusal = [](bool is_sealed) {
    return to_both<snap::Begin>(LedPair().meet({on_disk(id_at(8), {0}, is_sealed)}, {})).refusal;
  };
  CHECK(refusal(true) == "no node has rank 1 of the snapshot of step 8");
  CHECK(refusal(false).empty());
}

TEST_CASE("a distrusted snapshot gives way only if there is an earlier one") {
  const std::vector two{in_memory(id_at(4), {0, 1}), in_memory(id_at(8), {0, 1})};
  CHECK(to_both<snap::Begin>(LedPair().meet(two, two, 8)).resumed == id_at(4));
  const auto begin = to_both<snap::Begin>(LedPair().meet({two[1]}, {two[1]}, 8));
  CHECK((begin.resumed == id_at(8) && !begin.gave_way));
}

TEST_CASE("a step is safe when all nodes hold it, at the interval of the slowest") {
  LedPair job;
  job.meet({}, {});
  CHECK(job.say(0, snap::Holds{1, 5}).empty());
  CHECK(to_both<snap::Floor>(job.say(1, snap::Holds{2, 9})).step == 2);
  const auto safe = to_both<snap::Safe>(job.say(0, snap::Holds{2, 5}));
  CHECK((safe.step == 2 && safe.interval == 9 && safe.goes_to_disk));

  const snap::Id id{1, 2, "00112233"};
  CHECK(job.say(0, snap::Saved{id}).empty());
  SECTION("and sealed when all have saved it") {
    CHECK(to_both<snap::Sealed>(job.say(1, snap::Saved{id})).id == id);
  }
  SECTION("but not sealed if one could not") { CHECK(job.say(1, snap::Saved{id, true}).empty()); }
  for (const std::int64_t step : {11, 20}) {
    job.say(0, snap::Holds{step});
    CHECK(to_both<snap::Safe>(job.say(1, snap::Holds{step})).goes_to_disk == (step == 20));
    job.now += 6s;
  }
}

TEST_CASE("ranks are out of step only if every count says so") {
  const snap::Counted own{0, 8, {8, 20}};
  CHECK(!snap::are_out_of_step(own, {1, 8, {8, 20}}));
  CHECK(!snap::are_out_of_step(own, {1, 8, {8, 31}}));
  CHECK(!snap::are_out_of_step(own, {1, 8, {4, 20}}));
  CHECK(!snap::are_out_of_step(own, {1, 8}));
  CHECK(!snap::are_out_of_step(own, {1, 12, {12, 30}}));
  CHECK(snap::are_out_of_step(own, {1, 8, {7, 18}}));
  CHECK(snap::are_out_of_step(own, {1, 12, {6, 15}}));
  CHECK(snap::are_out_of_step({0, 8, {}, true}, {1, 9, {}, true}));
}

TEST_CASE("a step at which ranks are out of step never becomes safe") {
  LedPair job;
  job.meet({}, {});
  CHECK(job.say(0, snap::Counted{0, 4, {4}}).empty());
  job.say(0, snap::Holds{4});
  to_both<snap::Unequal>(job.say(1, snap::Counted{1, 4, {3}}));
  CHECK(job.say(1, snap::Holds{4}).empty());
}

TEST_CASE("a resume tells how old its snapshot is, if any node knows") {
  LedPair job;
  job.say(0, snap::Inventory{0, 0, 1, "a", {"a", 1}, {in_memory(id_at(8), {0})}});
  snap::Inventory old_hand{1, 1, 1, "b", {"b", 1}, {in_memory(id_at(8), {1})}};
  old_hand.reached = 11;
  old_hand.visits = {{id_at(4), 9s}, {id_at(8), 5s}};
  const auto begin = to_both<snap::Begin>(job.say(1, old_hand));
  CHECK((begin.age == 5s && begin.reached == 11));
}

TEST_CASE("a stop is at a step that no rank has passed") {
  LedPair job;
  job.meet({}, {});
  CHECK(job.say(1, snap::Reached{41}).empty());
  CHECK(to_both<snap::StopAt>(job.say(0, snap::Reached{40})).step == 42);
}

TEST_CASE("only the same failure at the same step casts doubt on a snapshot") {
  const Cause error{.kind = CauseKind::exception, .summary = "ValueError"};
  const Cause killed{.kind = CauseKind::signal, .exit_code = 128 + SIGKILL};
  const auto doubt = [](const Cause& cause, std::int64_t second_step) {
    snap::Retention retention;
    for (const std::int64_t step : {4, 8}) retention.on_whole(id_at(step), {});
    retention.on_end(cause, 10);
    retention.on_resume(id_at(8));
    retention.on_whole(id_at(9, 2), TimePoint() + 1h);
    retention.on_end(cause, second_step);
    return std::pair(retention.distrusted(), retention.keeps(id_at(4)));
  };
  CHECK(doubt(error, 10) == std::pair(std::optional<std::int64_t>(8), true));
  CHECK(!doubt(error, 11).first);
  CHECK(!doubt(killed, 10).first);
}

TEST_CASE("equal parts are kept once, and a buffer is lent again only when nobody holds it") {
  snap::PieceStore store(OwnCgroups{});
  std::string problem;
  const auto commit = [&](int rank, std::string_view bytes) {
    snap::Part part{{snap::digest_of(bytes), bytes.size()},
                    store.allocate({bytes.size()}, 0, problem)[0]};
    const void* const address = part.buffer->data();
    bytes.copy(part.buffer->data(), bytes.size());
    const snap::Manifest manifest{.id = id_at(1), .rank = rank, .parts = {part.name}};
    store.fill({{std::move(part)}}, {manifest}, [](int) { return true; });
    return address;
  };
  const void* const first = commit(0, "same");
  const void* const second = commit(1, "same");
  CHECK(first != second);
  CHECK(commit(2, "else") == second);
  CHECK(store.find(id_at(1), 1)->parts == store.find(id_at(1), 0)->parts);
  CHECK(store.find(id_at(1), 1)->parts[0]->bytes() == "same");
  CHECK(store.allocate({std::uint64_t{1} << 50}, 0, problem).empty());
  CHECK(problem.starts_with("it needs"));
}

TEST_CASE("there is no metadata for PyTorch while a shard is missing") {
  const auto half = [](int offset) {
    return snap::PieceIndex{{{"ab", 9}},
                            R"([{"path": ["w"], "dtype": "float32", "shape": [4], "sizes": [2],)"
                            R"("part": 0, "offset": 0, "length": 9, "offsets": [)" +
                                std::to_string(offset) + "]}]"};
  };
  CHECK(!snap::dcp_metadata({half(0), half(0)}));
  CHECK(snap::dcp_metadata({half(0), half(2)}));
  CHECK(!snap::dcp_metadata({{{}, "[{"}}));
}

}  // namespace ddprun::test
