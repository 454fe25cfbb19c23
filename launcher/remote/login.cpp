#include "launcher/remote/login.hpp"

#include <algorithm>
#include <array>
#include <csignal>
#include <system_error>
#include <tuple>
#include <utility>
#include <variant>

#include <fmt/core.h>

#include "rendezvous/base/formatting.hpp"
#include "rendezvous/net/delivery.hpp"

namespace ddprun {
namespace {

// For a node that unpacks or copies, or waits for another that shares its home to do so.
constexpr Duration time_to_unpack = 10min;

}  // namespace

Login::Login(net::EventLoop& loop, LoginPlan plan, Handlers handlers)
    : loop_(loop), plan_(std::move(plan)), handlers_(std::move(handlers)), deadline_(loop) {
  try {
    start();
    allow(plan_.patience);
  } catch (const std::system_error& error) {
    deadline_.after(0s, [this, how = std::string(error.what())] { leave({how}); });
  }
}

// ssh would linger on a dead connection. An agent of our own needs the time to end its workers.
Login::~Login() {
  if (child_ && plan_.node.way == NodeAddress::Way::ssh) child_->send(SIGKILL);
}

void Login::start() {
  const LoginCommand login = login_command(plan_.node, plan_.shipments->installation());
  UniqueFd link;
  UniqueFd errors;
  std::tie(link_, link) = net::Stream::to_descriptor(loop_);
  std::tie(errors_, errors) = net::Stream::to_descriptor(loop_);
  child_.emplace(loop_, login.command, std::array{link.get(), link.get(), errors.get()}, 0,
                 [this](int code) { on_exit(code); });
  link_->write(login.first_input);
  link_->read({[this](std::string_view bytes) { on_data(bytes); }, [](const std::string&) {}});
  errors_->read({[this](std::string_view bytes) { on_errors(bytes); }, [](const std::string&) {}});
}

void Login::allow(Duration patience) {
  deadline_.after(patience, [this, patience] {
    leave({"there was no answer within " + duration_text(patience),
           "check that the host is up, and that logging in to it asks no question"});
  });
}

void Login::write(std::string_view bytes) {
  if (stage_ == Stage::ready) link_->write(bytes);
}

void Login::on_data(std::string_view bytes) {
  if (stage_ == Stage::ready) {
    const auto deliver = handlers_.on_data;
    deliver(bytes);
  } else if (stage_ == Stage::logging_in) {
    on_chatter(bytes);
  } else {
    frames_.feed(bytes);
    net::deliver_messages(
        frames_, lifetime_, launcher_link::decode, std::bind_front(&Login::on_sync_message, this),
        [this](const protocol::ProtocolError& error) {
          leave({error.what(), "install the same release of ddprun on every node"});
        });
  }
}

// A login script may print anything. ddprun says no more after its greeting until it is spoken to.
void Login::on_chatter(std::string_view bytes) {
  const auto has_said = [this](std::string_view mark) {
    const std::size_t at = chatter_.find(mark);
    if (at != std::string::npos) chatter_.erase(0, at + mark.size());
    return at != std::string::npos;
  };
  chatter_ += bytes;
  if (has_said(installing_mark)) allow(time_to_unpack);
  if (has_said(wanted_mark)) ship(std::nullopt);
  if (!has_said(launcher_link::greeting)) {
    chatter_.erase(0, chatter_.size() - std::min(chatter_.size(), launcher_link::greeting.size()));
  } else if (const std::optional<launcher_link::Sync>& sync = plan_.shipments->sync()) {
    stage_ = Stage::syncing;
    allow(time_to_unpack);
    link_->write(launcher_link::encode(*sync));
  } else {
    become_ready();
  }
}

void Login::on_sync_message(launcher_link::Message message) {
  if (const auto* const wanted = std::get_if<launcher_link::WantsFiles>(&message)) {
    ship(wanted->indices);
  } else if (const auto* const synced = std::get_if<launcher_link::Synced>(&message);
             synced != nullptr && synced->problem.empty()) {
    say(plan_.shipments->note_folder(plan_.node.host, *synced));
    become_ready();
  } else {
    leave({"--sync failed there: " +
           (synced != nullptr ? synced->problem : "its ddprun is of another release")});
  }
}

void Login::ship(const std::optional<std::vector<int>>& indices) {
  const auto count = indices ? std::optional(indices->size()) : std::nullopt;
  plan_.shipments->request(
      loop_, indices,
      lifetime_.guard([this, count](const std::shared_ptr<const Shipments::Parcel>& parcel) {
        if (!parcel->problem.empty()) {
          leave({fmt::format("{} cannot be sent: {}", count ? "the files" : "ddprun",
                             parcel->problem)});
          return;
        }
        say(plan_.shipments->note_start(plan_.node.host, *parcel, count));
        if (!count) link_->write(fmt::format("{} {}\n", parcel->bytes.size(), parcel->sha256));
        ship_from(parcel, 0);
      }));
}

// In pieces, so that many hosts share one copy in memory.
void Login::ship_from(const std::shared_ptr<const Shipments::Parcel>& parcel, std::size_t offset) {
  const std::string piece = parcel->bytes.substr(offset, std::size_t{128} << 10);
  link_->write(stage_ == Stage::syncing ? launcher_link::encode(launcher_link::Archive{{piece}})
                                        : piece);
  allow(time_to_unpack);
  say(plan_.shipments->note_progress(piece.size()));
  const std::size_t next = offset + piece.size();
  if (!piece.empty())
    link_->when_sent(lifetime_.guard([this, parcel, next] {
      if (stage_ != Stage::ready && (parcel->sha256.empty() || stage_ == Stage::logging_in))
        ship_from(parcel, next);
    }));
}

void Login::become_ready() {
  stage_ = Stage::ready;
  deadline_.cancel();
  std::exchange(handlers_.on_ready, nullptr)();
}

// Banners and ssh's warnings matter only if the login fails.
void Login::on_errors(std::string_view bytes) {
  last_words_.feed(bytes, Clock::now());
  if (stage_ != Stage::logging_in) handlers_.on_text(std::string(bytes));
}

// A shared ssh connection may keep the sockets open, so the exit is the end.
void Login::on_exit(int code) {
  const auto alive = lifetime_.watch();
  link_->read_now();
  if (!alive.expired()) errors_->read_now();
  if (alive.expired()) return;
  const std::vector<std::string> lines = last_words_.lines();
  if (stage_ == Stage::logging_in) {
    leave(explain_failed_login(plan_.node, code,
                               lines.empty() ? fmt::format("exit code {}", code) : lines.back()));
  } else if (code > exit_code::signal_base && code <= exit_code::signal_base + SIGSYS) {
    leave({"it was killed by " + signal_name(code - exit_code::signal_base)});
  } else {
    leave({"it was closed"});
  }
}

void Login::say(const std::string& text) const {
  if (!text.empty())
    handlers_.on_text(fmt::format("ddprun: {}\n", printable(text, 2 * max_line_bytes)));
}

void Login::leave(Departure departure) {
  deadline_.cancel();
  if (const auto on_gone = std::exchange(handlers_.on_gone, nullptr)) on_gone(std::move(departure));
}

}  // namespace ddprun
