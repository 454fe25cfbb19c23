#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace ddprun {

// The whole terminal, through ncurses, for as long as this lives. The library is loaded only now,
// so that launching does not depend on it.
class FullScreen {
 public:
  enum class Key { none, quit, up, down, page_up, page_down, other };

  // Throws std::runtime_error.
  FullScreen();
  FullScreen(const FullScreen&) = delete;
  FullScreen& operator=(const FullScreen&) = delete;
  ~FullScreen();

  int rows() const;
  // Lines are cut at the edge. One of them is shown as a heading.
  void draw(const std::vector<std::string>& lines, int heading) const;
  // Never blocks.
  Key next_key() const;

 private:
  template <class Result = int, class... Arguments>
  Result call(const char* name, Arguments... arguments) const;

  void* library_;
  void* window_ = nullptr;
};

}  // namespace ddprun
