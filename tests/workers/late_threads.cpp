// For LD_PRELOAD. Acts as a busy machine at its worst: a new thread first runs when the process is
// already exiting, unless the process lasts for long enough.

#include <dlfcn.h>
#include <pthread.h>

#include <chrono>
#include <cstdlib>
#include <memory>
#include <semaphore>

namespace {

constexpr std::chrono::milliseconds longest_delay{300};

struct Start {
  void* (*function)(void*);
  void* argument;
};

std::counting_semaphore<> is_exiting{0};
std::counting_semaphore<> has_run{0};

// A thread may also end by pthread_exit, which unwinds its stack.
struct Run {
  ~Run() { has_run.release(); }
};

void* start_late(void* pointer) {
  const std::unique_ptr<Start> start(static_cast<Start*>(pointer));
  const Run run;
  (void)is_exiting.try_acquire_for(longest_delay);
  return start->function(start->argument);
}

void let_one_run() {
  is_exiting.release();
  (void)has_run.try_acquire_for(longest_delay);
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*function)(void*), void* argument) noexcept {
  const auto create =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  if (std::atexit(let_one_run) != 0) std::abort();
  return create(thread, attributes, start_late,
                std::make_unique<Start>(Start{function, argument}).release());
}
