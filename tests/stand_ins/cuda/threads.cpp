// Blocks, threads and barriers. One thread runs at a time, from one barrier to the next, so a
// missing barrier gives the same wrong result on every run.

#include <semaphore.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "emulation/cuda_runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
thread_local uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace stand_in {
namespace {

// Thread 0 is the caller. The others get threads of their own only if it reaches a barrier.
class Block {
 public:
  explicit Block(const std::function<void()>& kernel) : kernel_(kernel) {}

  void run() {
    threadIdx = {};
    kernel_();
    if (turns_.empty()) {
      is_plain_loop_ = true;
      for (threadIdx.x = 1; threadIdx.x < blockDim.x; ++threadIdx.x) kernel_();
      return;
    }
    is_ending_ = true;
    pass_turn();
    for (std::thread& thread : threads_) thread.join();
  }

  void wait_at_barrier() {
    require(!is_plain_loop_ && !is_ending_, "not every thread of a block reaches __syncthreads");
    if (turns_.empty()) start_threads();
    pass_turn();
    await_turn();
  }

 private:
  void start_threads() {
    turns_.resize(blockDim.x);
    for (sem_t& turn : turns_) sem_init(&turn, 0, 0);
    for (unsigned index = 1; index < blockDim.x; ++index) {
      threads_.emplace_back([this, index] {
        threadIdx.x = index;
        await_turn();
        kernel_();
        require(is_ending_, "not every thread of a block reaches __syncthreads");
        pass_turn();
      });
    }
  }

  void await_turn() { TEMP_FAILURE_RETRY(sem_wait(&turns_[threadIdx.x])); }
  void pass_turn() { sem_post(&turns_[(threadIdx.x + 1) % blockDim.x]); }

  const std::function<void()>& kernel_;
  std::vector<sem_t> turns_;
  std::vector<std::thread> threads_;
  bool is_plain_loop_ = false;
  bool is_ending_ = false;
};

Block* current_block = nullptr;

}  // namespace

// Backwards, since nothing may depend on the order of blocks.
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  gridDim = grid;
  blockDim = block;
  for (blockIdx.x = grid.x; blockIdx.x-- > 0;) {
    Block running(kernel);
    current_block = &running;
    running.run();
    current_block = nullptr;
  }
}

}  // namespace stand_in

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
void __syncthreads() { stand_in::current_block->wait_at_barrier(); }
