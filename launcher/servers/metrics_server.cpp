#include "launcher/servers/metrics_server.hpp"

#include <cstdint>

#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <fmt/core.h>

namespace ddprun {
namespace {

namespace http = boost::beast::http;

std::string exposition(const std::vector<Metric>& metrics) {
  std::string text;
  for (const Metric& metric : metrics) {
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", metric.name, metric.help,
                        metric.name.ends_with("_total") ? "counter" : "gauge");
    for (const auto& [labels, value] : metric.values)
      text += fmt::format("{}{} {}\n", metric.name, labels, value.number);
  }
  return text;
}

std::string response(std::string_view status, std::string_view body, bool is_head = false) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: "
      "{}\r\n"
      "Connection: close\r\n\r\n{}",
      status, body.size(), is_head ? "" : body);
}

}  // namespace

MetricsServer::MetricsServer(net::EventLoop& loop, std::unique_ptr<net::Listener> listener,
                             std::function<std::vector<Metric>()> collect)
    : listener_(std::move(listener)), collect_(std::move(collect)) {
  listener_->accept([this, &loop](std::unique_ptr<net::Stream> stream) {
    if (visits_.size() == most_connections) visits_.erase(visits_.begin());
    const std::uint64_t id = next_id_++;
    Visit& visit = visits_.try_emplace(id, loop).first->second;
    visit.stream = std::move(stream);
    visit.stream->read({.on_data = [this, id](std::string_view bytes) { on_data(id, bytes); },
                        .on_closed = [this, id](const std::string&) { visits_.erase(id); }});
    visit.deadline.after(request_time, [this, id] { visits_.erase(id); });
  });
}

void MetricsServer::on_data(std::uint64_t id, std::string_view bytes) {
  Visit& visit = visits_.at(id);
  http::request_parser<http::empty_body> parser;
  parser.header_limit(longest_request);
  boost::beast::error_code error;
  parser.put(boost::asio::buffer(visit.request.append(bytes)), error);
  if (error == http::error::need_more && visit.request.size() <= longest_request) return;

  const std::string target(parser.get().target());
  const std::string path = target.substr(0, target.find('?'));
  const bool is_head = parser.get().method() == http::verb::head;
  if (error) {
    visit.stream->write(response("400 Bad Request", "that is no HTTP request\n"));
  } else if (parser.get().method() != http::verb::get && !is_head) {
    visit.stream->write(response("405 Method Not Allowed", "use GET\n"));
  } else if (path == "/metrics" || path == "/healthz") {
    visit.stream->write(
        response("200 OK", path == "/metrics" ? exposition(collect_()) : "ok\n", is_head));
  } else {
    visit.stream->write(response("404 Not Found", "there are /metrics and /healthz\n", is_head));
  }
  visit.stream->hold(true);
  visit.stream->when_sent([this, id] { visits_.erase(id); });
}

}  // namespace ddprun
