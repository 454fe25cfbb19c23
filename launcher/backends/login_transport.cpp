#include "launcher/backends/login_transport.hpp"

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "rendezvous/net/delivery.hpp"

namespace ddprun {
namespace {

class LoginTransport : public Transport {
 public:
  LoginTransport(net::EventLoop& loop, const LoginPlan& plan, Handlers handlers)
      : handlers_(std::move(handlers)),
        login_(loop, plan,
               {handlers_.on_ready, [this](std::string_view bytes) { on_data(bytes); },
                [on_message = handlers_.on_message](const std::string& lines) {
                  on_message(launcher_link::Output{StandardStream::err, -1, "", lines});
                },
                [this, way = plan.node.way](Departure how) { on_gone(way, std::move(how)); }}) {}

  void send(const launcher_link::Message& message) override {
    login_.write(launcher_link::encode(message));
  }

 private:
  // An ssh that exits may only have lost its connection.
  void on_gone(NodeAddress::Way way, Departure how) {
    const Handlers handlers = handlers_;
    if (way == NodeAddress::Way::local) handlers.on_message(launcher_link::Gone{});
    handlers.on_gone(std::move(how));
  }

  void on_data(std::string_view bytes) {
    frames_.feed(bytes);
    net::deliver_messages(
        frames_, lifetime_, launcher_link::decode, handlers_.on_message,
        [leave = handlers_.on_gone](const protocol::ProtocolError& error) {
          leave({error.what(), "install the same release of ddprun on every node"});
        });
  }

  Handlers handlers_;
  Login login_;
  protocol::FrameReader frames_{launcher_link::max_frame_bytes};
  net::Lifetime lifetime_;
};

}  // namespace

Transport::Factory login_transport(const LoginPlan& plan) {
  return [plan](net::EventLoop& loop, Transport::Handlers handlers) {
    return std::make_unique<LoginTransport>(loop, plan, std::move(handlers));
  };
}

}  // namespace ddprun
