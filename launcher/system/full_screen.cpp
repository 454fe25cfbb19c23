#include "launcher/system/full_screen.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <clocale>
#include <cstdio>
#include <tuple>

namespace ddprun {

template <class Result, class... Arguments>
Result FullScreen::call(const char* name, Arguments... arguments) const {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(library_, name))(arguments...);
}

FullScreen::FullScreen() : library_(dlopen("libncursesw.so.6", RTLD_LAZY)) {
  if (library_ == nullptr) library_ = dlopen("libncursesw.so.5", RTLD_LAZY);
  if (library_ == nullptr)
    throw std::runtime_error(
        "the live view needs ncurses; install libncursesw6, or run: watch 'ddprun top | cat'");
  std::ignore = std::setlocale(LC_CTYPE, "");
  if (call<void*>("newterm", static_cast<const char*>(nullptr), stdout, stdin) == nullptr)
    throw std::runtime_error("ncurses does not know this terminal; set TERM, for example to xterm");
  window_ = *static_cast<void**>(dlsym(library_, "stdscr"));
  call("cbreak");
  call("noecho");
  call("curs_set", 0);
  call("nodelay", window_, true);
  call("keypad", window_, true);
}

FullScreen::~FullScreen() { call("endwin"); }

int FullScreen::rows() const { return call("getmaxy", window_); }

void FullScreen::draw(const std::vector<std::string>& lines, int heading) const {
  call("werase", window_);
  for (int row = 0; row < std::min(static_cast<int>(lines.size()), rows()); ++row) {
    call(row == heading ? "wstandout" : "wstandend", window_);
    call("mvwaddnstr", window_, row, 0, lines[row].c_str(), call("getmaxx", window_));
  }
  call("wrefresh", window_);
}

// The numbers are those of curses.h.
FullScreen::Key FullScreen::next_key() const {
  switch (call("wgetch", window_)) {
    case -1: return Key::none;
    case 'q': return Key::quit;
    case 0402: return Key::down;
    case 0403: return Key::up;
    case 0522: return Key::page_down;
    case 0523: return Key::page_up;
    default: return Key::other;
  }
}

}  // namespace ddprun
