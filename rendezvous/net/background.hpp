#pragma once

#include <memory>
#include <utility>

#include "rendezvous/net/event_loop.hpp"

namespace ddprun::net {

// Runs the work on a thread that takes no signals. It is never joined, so a call that is stuck in
// the kernel cannot keep the program from exiting. Threads are used again, and at the limit on
// processes work waits for one, so a job that hits that limit still gets its verdict. Throws
// std::system_error if there is no thread at all.
void run_on_thread(Callback work);

// Runs work that may block, such as DNS or a slow file system, and hands its result to the loop.
template <class Work, class Done>
void run_in_background(EventLoop& loop, const Lifetime& owner, Work work, Done done) {
  run_on_thread([work = std::move(work), done = owner.guard(std::move(done)),
                 post = loop.mailbox()]() mutable {
    post([result = std::make_shared<decltype(work())>(work()), done]() mutable {
      done(std::move(*result));
    });
  });
}

}  // namespace ddprun::net
