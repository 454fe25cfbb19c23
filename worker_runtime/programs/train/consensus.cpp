#include "worker_runtime/programs/train/consensus.hpp"

#include <array>
#include <atomic>
#include <csignal>

namespace ddprun::runtime {
namespace {

enum Field { loss, waiting_share, save_votes, term_votes, interrupt_votes, field_count };

std::array<std::atomic<bool>, field_count> has_vote;

void note_signal(int signal) {
  if (signal == SIGUSR1) has_vote[save_votes] = true;
  if (signal == SIGTERM) has_vote[term_votes] = true;
  if (signal == SIGINT) has_vote[interrupt_votes] = true;
}

}  // namespace

void Consensus::catch_signals() {
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
  // A limit on file sizes then gives an error that can be explained.
  std::ignore = std::signal(SIGXFSZ, SIG_IGN);
}

Consensus::Consensus(Context& context)
    : context_(context),
      ballot_(context.device(), field_count),
      excused_(context.communicator().time_waited()) {}

double Consensus::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began_).count();
}

Consensus::Agreed Consensus::reach(float own_loss) {
  const std::chrono::duration<double> waited = context_.communicator().time_waited() - excused_;
  std::vector<float> fields{own_loss, static_cast<float>(waited.count() / seconds())};
  for (const Field vote : {save_votes, term_votes, interrupt_votes})
    fields.push_back(has_vote[vote].exchange(false) ? 1 : 0);
  ballot_.upload(fields);
  context_.communicator().all_reduce(ballot_).wait();
  fields = ballot_.download();

  Agreed agreed{fields[loss], static_cast<double>(fields[waiting_share]) / context_.world_size()};
  if (fields[interrupt_votes] > 0) agreed.stop_signal = SIGINT;
  if (fields[term_votes] > 0) agreed.stop_signal = SIGTERM;
  agreed.wants_checkpoint = fields[save_votes] > 0 || agreed.stop_signal != 0;
  return agreed;
}

}  // namespace ddprun::runtime
