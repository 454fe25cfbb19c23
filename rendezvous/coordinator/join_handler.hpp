#pragma once

#include <optional>
#include <string>

#include "rendezvous/coordinator/phases.hpp"

namespace ddprun::coordinator {

// Whether this node could join a later attempt of the job.
bool could_take(const Job& job, const protocol::Join& join);

// Admits or refuses the node at the other end of one link. admission.hpp has the reasons.
class JoinHandler {
 public:
  JoinHandler(Job& job, LinkId link) : job_(job), link_(link) {}

  // `job_id` is the job that the node asks for.
  void handle(const std::string& job_id, JoiningNode node);
  // Refuses a node that may be one of the job's, and so tells the others.
  void refuse_and_tell(const Cause& cause);

 private:
  std::optional<Cause> outsiders_mistake(const std::string& job_id, const JoiningNode& node) const;
  void on_rival(const protocol::Join& join, bool is_another_node);
  void on_herald(const std::string& job_id, const JoiningNode& node);
  void on_latecomer(JoiningNode node);
  void on_returning(JoiningNode node);
  void catch_up(const protocol::Join& join, const protocol::ResumeState& state);
  void admit(JoiningNode node);
  void admit_to_started_job(JoiningNode node);
  void rebind(Member& member);
  void refuse(const Cause& cause);
  void refuse_outsider(const Cause& cause, const JoiningNode& node);
  void log_refusal(const std::string& reason);

  Job& job_;
  LinkId link_;
};

}  // namespace ddprun::coordinator
