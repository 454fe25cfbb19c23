#pragma once

#include "ddprun/context.hpp"

namespace ddprun::runtime {

// What all ranks come to know at one step. Signals reach ranks at different moments, so they are
// acted on only through this.
class Consensus {
 public:
  struct Agreed {
    float loss = 0;
    double waiting_share = 0;  // of the time since training began, on the mean rank
    bool wants_checkpoint = false;
    int stop_signal = 0;
  };

  // From here on, SIGUSR1 asks for a checkpoint, and SIGTERM and SIGINT for one and then the end.
  static void catch_signals();

  explicit Consensus(Context& context);

  // All ranks must call it. It waits for the device.
  Agreed reach(float own_loss);

  // Leaves what ranks wait during this call out of the waiting share.
  template <class Call>
  auto excusing(Call call) {
    const std::chrono::nanoseconds before = context_.communicator().time_waited();
    auto result = call();
    excused_ += context_.communicator().time_waited() - before;
    return result;
  }

  double seconds() const;

 private:
  Context& context_;
  DeviceArray<float> ballot_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::chrono::nanoseconds excused_;
};

}  // namespace ddprun::runtime
