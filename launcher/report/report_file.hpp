#pragma once

#include <string>

#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {

// The --report document. Its fields are public: they may be added to, and never changed.
std::string report_json(const Verdict& verdict, const std::string& job_id);

// A failure as torchrun leaves it in its own TORCHELASTIC_ERROR_FILE.
std::string torch_error_json(const Cause& cause);

// These return the reason for a failure, or nothing.
std::string why_unwritable(const std::string& path);
std::string write_atomically(const std::string& path, const std::string& contents);

}  // namespace ddprun
