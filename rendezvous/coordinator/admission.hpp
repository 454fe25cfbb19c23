#pragma once

// Why a node cannot join a job, in words that fit both that node and the ones already there.

#include <optional>
#include <string>

#include "rendezvous/protocol/messages.hpp"

namespace ddprun {

// A join that no ddprun would send.
bool is_malformed(const protocol::Join& join);

std::string node_range_text(protocol::NodeRange nodes);

std::optional<Cause> different_settings(const protocol::Join& present,
                                        const protocol::Join& arriving);
Cause repeated_node_rank(const protocol::Join& present, const protocol::Join& arriving);
Cause different_job_id(const std::string& job_id, const std::string& other_id,
                       const protocol::Join& arriving);
Cause different_version(int server_version, int agent_version, const std::string& agent_host);
Cause different_program(const protocol::Join& arriving);
Cause different_user(const protocol::Join& arriving);
Cause outside_of_step(const protocol::Join& arriving);
Cause lacks_home_secret(const protocol::Join& arriving);
Cause unproven_program(const protocol::Join& arriving);
Cause job_is_full(int node_count, const protocol::Join& arriving);
Cause job_went_on_without(const protocol::Join& returning);
Cause job_runs_elsewhere(const protocol::Join& herald);

}  // namespace ddprun
