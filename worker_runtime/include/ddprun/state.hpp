#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ddprun/buffer.hpp"
#include "ddprun/context.hpp"

namespace ddprun {

// Training state that outlasts failures. In a job that may restart or has --checkpoint-dir, the
// agent keeps snapshots of the arrays; otherwise this only counts steps. Every rank makes one.
class State {
 public:
  // Restores the arrays, if the job has a snapshot. They must outlive the State. A snapshot with
  // other sizes or another `description`, such as the model's name, ends the job.
  State(Context& context, std::vector<Buffer> arrays, const std::string& description = "");
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  // The number of commits, with those of earlier attempts.
  std::int64_t step() const { return step_; }

  // Ends a step, and takes a snapshot if one is due.
  void commit();

  // Ends training: takes a last snapshot, and waits until it is kept. A stop then need not wait for
  // another commit, and none may follow.
  void finish();

 private:
  class Snapshots;

  std::unique_ptr<Snapshots> snapshots_;
  std::int64_t step_ = 0;
  bool is_finished_ = false;
};

}  // namespace ddprun
