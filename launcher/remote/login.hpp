#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "agent/output/lines.hpp"
#include "launcher/remote/child.hpp"
#include "launcher/remote/login_command.hpp"
#include "launcher/remote/shipments.hpp"
#include "rendezvous/net/sockets.hpp"

namespace ddprun {

struct LoginPlan {
  NodeAddress node;
  std::shared_ptr<Shipments> shipments;
  Duration patience = 30s;
};

// A link to a ddprun on a node. It is ready once the node has ddprun and, with --sync, the job's
// files. Destroying it hangs up.
class Login {
 public:
  // None is called from the constructor, and any may destroy the login.
  struct Handlers {
    net::Callback on_ready;
    std::function<void(std::string_view bytes)> on_data;
    std::function<void(const std::string& lines)> on_text;  // for the user's stderr
    std::function<void(Departure)> on_gone;                 // at most once, and last
  };

  Login(net::EventLoop& loop, LoginPlan plan, Handlers handlers);
  Login(const Login&) = delete;
  Login& operator=(const Login&) = delete;
  ~Login();

  // Bytes are dropped until it is ready, since a shell may still be reading them.
  void write(std::string_view bytes);

 private:
  enum class Stage { logging_in, syncing, ready };

  void start();
  void allow(Duration patience);
  void on_data(std::string_view bytes);
  void on_chatter(std::string_view bytes);
  void on_sync_message(launcher_link::Message message);
  void ship(const std::optional<std::vector<int>>& indices);
  void ship_from(const std::shared_ptr<const Shipments::Parcel>& parcel, std::size_t offset);
  void become_ready();
  void on_errors(std::string_view bytes);
  void on_exit(int code);
  void say(const std::string& text) const;
  void leave(Departure departure);

  net::EventLoop& loop_;
  LoginPlan plan_;
  Handlers handlers_;
  Stage stage_ = Stage::logging_in;
  std::unique_ptr<net::Stream> link_;
  std::unique_ptr<net::Stream> errors_;
  std::optional<Child> child_;
  std::string chatter_;
  protocol::FrameReader frames_{launcher_link::max_frame_bytes};
  Tail last_words_;
  net::Timer deadline_;
  net::Lifetime lifetime_;
};

}  // namespace ddprun
