#include "agent/viewer/debug_terminal.hpp"

#include <algorithm>
#include <utility>
#include <variant>

#include <fmt/core.h>

#include "rendezvous/base/overloaded.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {

DebugTerminal::DebugTerminal(net::EventLoop& loop, Console& console,
                             JobChannel::Factory open_channel, OnIdle on_idle)
    : loop_(loop),
      console_(console),
      open_channel_(std::move(open_channel)),
      on_idle_(std::move(on_idle)) {}

void DebugTerminal::offer(int rank) {
  // An old log may name one rank again and again.
  if (ranks_.size() > 1 && std::find(ranks_.begin() + 1, ranks_.end(), rank) != ranks_.end())
    return;
  ranks_.push_back(rank);
  if (ranks_.size() == 1) attach();
}

void DebugTerminal::attach() {
  channel_ = open_channel_(loop_, {[this](const inspection::Answer& answer) { on_answer(answer); },
                                   [this](const std::string& problem) { finish(problem); }});
  const Display display = own_display();
  channel_->ask(ranks_.front(), inspection::Attach{display.rows, display.columns});
}

void DebugTerminal::on_answer(const inspection::Answer& answer) {
  const auto take = Overloaded{
      [&](inspection::Expect expect) {
        if (expect.nodes == 0)
          finish("it does not run, or this node has not proved to the others who its user is");
      },
      [&](const inspection::Attached& attached) {
        keyboard_.emplace();
        console_.say(fmt::format("debugging rank {} on {}; {}", ranks_.front(), attached.host,
                                 patience_ ? "type whole lines, since srun is in between"
                                           : "other output waits, and Ctrl-] leaves"));
        console_.lend(true);
        read_keys();
        if (patience_) {
          first_line_.after(is_deserted_ ? 0s : *patience_, [this] {
            is_deserted_ = true;
            on_keys("");
          });
        }
      },
      [&](const inspection::Screen& screen) { show(screen.bytes.text); },
      [&](const inspection::Done& done) { finish(done.problem); },
      [](const auto&) {},
  };
  std::visit(take, answer);
}

// srun would hold a prompt back until its line ends.
void DebugTerminal::show(const std::string& bytes) {
  console_.show_lent(bytes);
  if (!patience_) return;
  line_ += bytes;
  line_.erase(0, line_.rfind('\n') + 1);
  if (!contains(line_, "Pdb) ")) return;
  line_.clear();
  console_.show_lent("\n");
}

void DebugTerminal::read_keys() {
  net::run_in_background(
      loop_, session_,
      [session = session_.watch()] { return read_stdin([&] { return !session.expired(); }); },
      [this](const std::optional<std::string>& keys) { on_keys(keys.value_or("")); });
}

// When piped commands run out, the program goes on.
void DebugTerminal::on_keys(std::string keys) {
  constexpr char leave = '\x1d';
  first_line_.cancel();
  if (keys.find(leave) != std::string::npos) {
    console_.show_lent("\n");
    release();
    console_.say(fmt::format("rank {0} stays stopped; `ddprun debug --rank {0}` attaches again",
                             ranks_.front()));
    finish("");
    return;
  }
  if (keys.empty()) {
    keys = "continue\n";
  } else {
    read_keys();
  }
  channel_->ask(ranks_.front(), inspection::Keys{{std::move(keys)}});
}

void DebugTerminal::release() {
  session_.renew();
  first_line_.cancel();
  if (!keyboard_) return;
  keyboard_.reset();
  console_.lend(false);
}

void DebugTerminal::finish(const std::string& problem) {
  const std::string text =
      problem.empty() ? "" : fmt::format("cannot debug rank {}: {}", ranks_.front(), problem);
  release();
  channel_.reset();
  ranks_.pop_front();
  if (ranks_.empty()) {
    on_idle_(text);
  } else {
    attach();
  }
}

}  // namespace ddprun
