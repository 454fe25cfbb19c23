#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "rendezvous/net/sockets.hpp"

namespace ddprun {

// Prometheus's text format. No label ever holds a user's text.
struct Metric {
  // Counts convert to it.
  struct Value {
    Value() = default;
    template <class Number>
    Value(Number given)
        : number(static_cast<double>(given)) {}  // NOLINT(google-explicit-constructor)

    double number = 0;
  };

  std::string_view name;  // counters end in _total
  std::string_view help;
  std::map<std::string, Value> values;  // by labels, as in {state="free"}, or ""
};

// An HTTP server for Prometheus and health probes: GET /metrics and GET /healthz.
class MetricsServer {
 public:
  static constexpr std::size_t most_connections = 64;
  static constexpr std::uint32_t longest_request = 8192;
  static constexpr Duration request_time = 5s;

  MetricsServer(net::EventLoop& loop, std::unique_ptr<net::Listener> listener,
                std::function<std::vector<Metric>()> collect);

 private:
  struct Visit {
    explicit Visit(net::EventLoop& loop) : deadline(loop) {}

    std::unique_ptr<net::Stream> stream;
    std::string request;
    net::Timer deadline;
  };

  void on_data(std::uint64_t id, std::string_view bytes);

  std::unique_ptr<net::Listener> listener_;
  std::function<std::vector<Metric>()> collect_;
  std::map<std::uint64_t, Visit> visits_;
  std::uint64_t next_id_ = 0;
};

}  // namespace ddprun
