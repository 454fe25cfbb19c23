#include "ddprun/communicator.hpp"

#include <fmt/core.h>

#include "worker_runtime/collectives/collective_log.hpp"

namespace ddprun {
namespace {

using Kind = runtime::Operation::Kind;

int checked_rank(int rank, int world_size, const char* role) {
  if (rank >= 0 && rank < world_size) return rank;
  throw Error(fmt::format("the {} is {}, but the ranks are 0 to {}", role, rank, world_size - 1));
}

}  // namespace

bool Work::is_done() const { return transport_ == nullptr || transport_->is_done(ticket_); }

void Work::wait() const {
  if (transport_ != nullptr) transport_->wait(ticket_);
}

void Work::join() const {
  if (transport_ != nullptr) transport_->join(ticket_);
}

Work Communicator::all_reduce(Buffer values, Reduction reduction) {
  return start({Kind::all_reduce, values, values, reduction});
}

Work Communicator::broadcast(Buffer values, int root) {
  return start({.kind = Kind::broadcast,
                .input = values,
                .output = values,
                .source = checked_rank(root, world_size_, "root of a broadcast")});
}

Work Communicator::all_gather(Buffer own, Buffer all) {
  return start({Kind::all_gather, own, all});
}

Work Communicator::reduce_scatter(Buffer all, Buffer own, Reduction reduction) {
  return start({Kind::reduce_scatter, all, own, reduction});
}

Work Communicator::all_to_all(Buffer sent, Buffer received) {
  return start({Kind::all_to_all, sent, received});
}

Work Communicator::send(Buffer values, int to) {
  return start({.kind = Kind::transfer,
                .input = values,
                .destination = checked_rank(to, world_size_, "destination of a send")});
}

Work Communicator::receive(Buffer values, int from) {
  return start({.kind = Kind::transfer,
                .output = values,
                .source = checked_rank(from, world_size_, "source of a receive")});
}

Work Communicator::send_receive(Buffer sent, int to, Buffer received, int from) {
  return start({.kind = Kind::transfer,
                .input = sent,
                .output = received,
                .source = checked_rank(from, world_size_, "source of a receive"),
                .destination = checked_rank(to, world_size_, "destination of a send")});
}

Work Communicator::barrier() { return start({}); }

std::chrono::nanoseconds Communicator::time_waited() const { return log_.waited(); }
ncclComm* Communicator::nccl_communicator() const { return transport_.nccl_communicator(); }
CUstream_st* Communicator::stream() const { return transport_.stream(); }

Work Communicator::start(const runtime::Operation& operation) {
  operation.check(rank_, world_size_);
  const runtime::Ticket ticket = log_.record(operation);
  transport_.start(operation, ticket);
  return {transport_, ticket};
}

}  // namespace ddprun
