#pragma once

#include <string>

namespace ddprun::runtime {

// How ranks find each other before they can communicate. Both calls throw Error.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  // A rank posts each key once. A value is at most 256 KiB.
  virtual void post(const std::string& key, const std::string& value) = 0;

  // Waits, for a bounded time, until that rank has posted the key.
  virtual std::string fetch(int rank, const std::string& key) = 0;
};

}  // namespace ddprun::runtime
