#include "launcher/backends/srun_transport.hpp"

#include <unistd.h>

#include <csignal>
#include <deque>

#include "launcher/backends/srun_link.hpp"
#include "launcher/backends/srun_output.hpp"
#include "launcher/remote/child.hpp"
#include "launcher/sites/slurm/slurm_queries.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {
namespace {

class SrunTransport : public Transport {
 public:
  // If the launcher is killed, srun passes an interrupt on to the step.
  SrunTransport(net::EventLoop& loop, const Command& srun, std::optional<SlurmJob> job,
                Handlers handlers)
      : loop_(loop),
        job_(std::move(job)),
        step_(loop, handlers.on_message),
        output_(loop, handlers.on_message),
        srun_(loop, with_variables(srun, step_.variables()), output_.descriptors(), SIGINT,
              [this, on_gone = std::move(handlers.on_gone)](int code) {
                has_exited_ = true;
                output_.drain();
                // A step that was killed as it started has given no verdict.
                on_gone({.exit_code =
                             was_cut_short_ ? std::nullopt : std::optional(step_.exit_code(code))});
              }) {}

  void send(const launcher_link::Message& message) override {
    if (const auto* const hold = std::get_if<launcher_link::Hold>(&message))
      output_.hold(hold->is_held && !has_exited_);
    const auto* const request = std::get_if<launcher_link::Signal>(&message);
    if (request == nullptr) return;
    const int signal = request->signal;
    if (signal == SIGUSR1 || signal == SIGUSR2) {
      srun_.send(signal);
      return;
    }
    net::run_in_background(
        loop_, lifetime_,
        [pid = srun_.pid(), job = job_, signal] { return signal_step_of(pid, job, signal); },
        [this](bool is_sent) {
          if (is_sent) return;
          was_cut_short_ = true;
          srun_.send(SIGTERM);
        });
  }

 private:
  static Command with_variables(Command command, const std::vector<std::string>& variables) {
    command.environment.insert(command.environment.end(), variables.begin(), variables.end());
    return command;
  }

  net::EventLoop& loop_;
  std::optional<SlurmJob> job_;
  bool was_cut_short_ = false;
  bool has_exited_ = false;
  StepListener step_;
  SrunOutput output_;
  Child srun_;
  net::Lifetime lifetime_;
};

}  // namespace

Transport::Factory srun_transport(const Command& srun, const std::optional<SlurmJob>& job) {
  return [srun, job](net::EventLoop& loop, Transport::Handlers handlers) {
    return std::make_unique<SrunTransport>(loop, srun, job, std::move(handlers));
  };
}

}  // namespace ddprun
