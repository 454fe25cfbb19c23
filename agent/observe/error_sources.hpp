#pragma once

// Finding errors in what workers leave behind.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rendezvous/protocol/worker_messages.hpp"

namespace ddprun {

// The Python traceback that the output ends with, give or take a few lines of clean-up.
std::optional<protocol::WorkerError> final_traceback(const std::vector<std::string>& lines);

// The uncaught C++ exception that libstdc++ describes before it aborts.
std::optional<protocol::WorkerError> final_cpp_exception(const std::vector<std::string>& lines);

// The traceback of a program that then aborted as Python shut down, under a thread of PyTorch's.
std::optional<protocol::WorkerError> traceback_before_abort(std::vector<std::string> lines);

// What the watchdog of PyTorch's NCCL back end printed, when it first found an operation failed.
std::optional<protocol::WorkerError> watchdogs_error(const std::vector<std::string>& lines);

// The file that torch's @record writes.
std::optional<protocol::WorkerError> parse_error_file(std::string_view json);

// The crashed thread's frames from a faulthandler dump, outermost first.
std::vector<std::string> crashed_thread_frames(const std::vector<std::string>& lines);

// What MPICH or Open MPI, and JAX's coordination service, print as they end a process.
std::optional<protocol::WorkerError> fatal_mpi_error(const std::vector<std::string>& lines);
std::optional<protocol::WorkerError> fatal_jax_error(const std::vector<std::string>& lines);

}  // namespace ddprun
