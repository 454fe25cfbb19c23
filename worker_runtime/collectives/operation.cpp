#include "worker_runtime/collectives/operation.hpp"

#include <array>

#include <fmt/core.h>

namespace ddprun::runtime {
namespace {

using Kind = Operation::Kind;

std::string buffer_text(const Buffer& buffer) {
  constexpr std::array names{"float32", "float16", "bfloat16", "int32", "int64"};
  return fmt::format("{} x {}", buffer.count, names.at(static_cast<std::size_t>(buffer.type)));
}

bool overlap(const Buffer& one, const Buffer& other) {
  const auto begin = [](const Buffer& buffer) {
    return reinterpret_cast<std::uintptr_t>(buffer.data);
  };
  return begin(one) < begin(other) + other.bytes() && begin(other) < begin(one) + one.bytes();
}

std::string problem_with_parts(const Buffer& own, const Buffer& all, int rank, int world_size) {
  if (own.type != all.type || own.count * world_size != all.count) {
    return fmt::format("{} is not {} parts of {}", buffer_text(all), world_size, buffer_text(own));
  }
  const bool is_in_place = own.data == all.part(rank * own.count, own.count).data;
  return overlap(own, all) && !is_in_place ? "the buffers overlap, but not in this rank's part"
                                           : "";
}

std::string problem_with_transfer(const Operation& operation, int rank) {
  const bool sends_to_self = operation.destination == rank;
  if (sends_to_self != (operation.source == rank))
    return "a rank can reach itself only as both ends of one send_receive";
  if (sends_to_self && operation.input.bytes() != operation.output.bytes())
    return "a rank that sends to itself must receive as much";
  return overlap(operation.input, operation.output) ? "the buffers overlap" : "";
}

std::string problem_with(const Operation& operation, int rank, int world_size) {
  const Buffer& input = operation.input;
  const Buffer& output = operation.output;
  if ((input.count > 0 && input.data == nullptr) || (output.count > 0 && output.data == nullptr))
    return "a buffer is null";
  switch (operation.kind) {
    case Kind::all_gather: return problem_with_parts(input, output, rank, world_size);
    case Kind::reduce_scatter: return problem_with_parts(output, input, rank, world_size);
    case Kind::transfer: return problem_with_transfer(operation, rank);
    case Kind::all_to_all:
      if (input.type != output.type || input.count != output.count ||
          input.count % world_size != 0) {
        return fmt::format("{} and {} are not the same {} parts", buffer_text(input),
                           buffer_text(output), world_size);
      }
      return overlap(input, output) ? "the buffers overlap" : "";
    default: return {};
  }
}

}  // namespace

std::string_view Operation::name() const {
  constexpr std::array names{"all_reduce", "broadcast", "all_gather",  "reduce_scatter",
                             "all_to_all", "barrier",   "send_receive"};
  if (kind == Kind::transfer && source == nobody) return "send";
  if (kind == Kind::transfer && destination == nobody) return "receive";
  return names.at(static_cast<std::size_t>(kind));
}

std::string Operation::size_text() const {
  if (kind == Kind::barrier) return {};
  return buffer_text(input) + (kind == Kind::broadcast ? fmt::format(" from rank {}", source) : "");
}

void Operation::check(int rank, int world_size) const {
  if (const std::string problem = problem_with(*this, rank, world_size); !problem.empty())
    throw Error(fmt::format("{}: {}", name(), problem));
}

}  // namespace ddprun::runtime
