#include "rendezvous/client/herald.hpp"

#include <utility>

#include "rendezvous/client/node_check.hpp"
#include "rendezvous/net/background.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace ddprun {

// Anyone may hold the endpoint by now, so nothing in the message lets its reader join.
Herald::Herald(net::EventLoop& loop, const RendezvousConfig& plan,
               std::vector<std::string> addresses, const protocol::Join& own)
    : loop_(loop),
      plan_(plan),
      addresses_(std::move(addresses)),
      join_{.token = "herald",
            .id = own.id,
            .host = own.host,
            .contact = {.vote_port = own.contact.vote_port},
            .terms = own.terms,
            .is_herald = true,
            .run = own.run},
      pause_(loop),
      next_look_up_(loop) {
  resolve();
  call();
}

void Herald::call() {
  const TimePoint now = Clock::now();
  // MUNGE's credentials expire, but are too dear to make for every call.
  if (now - signed_at_ >= timing::call) {
    join_.proofs = make_proofs(plan_, join_);
    signed_at_ = now;
  }
  call_.emplace(loop_, plan_, addresses_, plan_.endpoint.port, join_,
                [this, now](const auto&) { pause_.at(now + timing::search, [this] { call(); }); });
}

// A replacement may have the old node's name and another address.
void Herald::resolve() {
  net::run_in_background(
      loop_, lifetime_, [host = plan_.endpoint.host] { return net::resolve(host); },
      [this](net::Resolution found) {
        if (!found.addresses.empty()) addresses_ = std::move(found.addresses);
        next_look_up_.after(timing::call, [this] { resolve(); });
      });
}

}  // namespace ddprun
