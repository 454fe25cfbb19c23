#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <string>

#include "agent/lifecycle/events.hpp"
#include "agent/workers/worker.hpp"
#include "rendezvous/protocol/framing.hpp"

namespace ddprun {

using EmitEvent = std::function<void(lifecycle::Event)>;

// The Unix socket on which workers register, report errors and exchange start-up data. It is
// found by name, because wrappers drop inherited descriptors.
class WorkerSocket {
 public:
  using OnBreakpoint =
      std::function<void(std::unique_ptr<net::Stream>, const protocol::Breakpoint&)>;

  // Throws std::system_error.
  WorkerSocket(net::EventLoop& loop, const std::string& name, std::deque<Worker>& workers,
               EmitEvent emit, OnBreakpoint on_breakpoint);

  // The value of DDPRUN_AGENT_SOCKET.
  const std::string& address() const { return address_; }

  void deliver(const protocol::Posting& posting);

  // Processes pending messages now, without waiting for the event loop.
  void catch_up();

 private:
  struct Connection {
    std::unique_ptr<net::Stream> newcomer;  // until it says hello
    Worker* worker = nullptr;
    Registrant* registrant = nullptr;
    protocol::FrameReader frames;
    bool is_closed = false;

    net::Stream* stream() const {
      return registrant != nullptr ? registrant->stream.get() : newcomer.get();
    }
  };

  void welcome(std::unique_ptr<net::Stream> stream);
  void on_data(Connection& connection, std::string_view bytes);
  void on_hello(Connection& connection, const protocol::Hello& hello);
  void on_breakpoint(Connection& connection, protocol::Breakpoint breakpoint);
  void on_message(Worker& worker, Registrant& registrant, protocol::WorkerMessage& message);
  void on_failing(const Worker& worker, Registrant& registrant, protocol::WorkerError error);
  void await_exit(const Worker& worker, Registrant& registrant);
  void on_answer(Worker& worker, Registrant& registrant, protocol::Answer answer);
  void close(Connection& connection);

  net::EventLoop& loop_;
  std::string address_;
  std::deque<Worker>& workers_;
  EmitEvent emit_;
  OnBreakpoint on_breakpoint_;
  std::list<Connection> connections_;
  std::unique_ptr<net::Listener> listener_;
};

}  // namespace ddprun
