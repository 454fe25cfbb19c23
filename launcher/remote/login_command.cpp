#include "launcher/remote/login_command.hpp"

#include <sys/utsname.h>

#include <utility>
#include <vector>

#include <fmt/core.h>

#include "agent/process/tool.hpp"
#include "launcher/remote/build_id.hpp"
#include "rendezvous/base/text.hpp"
#include "rendezvous/protocol/verdict.hpp"

namespace ddprun {
namespace {

// All that a login shell parses. It reads alike in sh, csh and fish.
constexpr std::string_view remote_command = R"(exec sh -c 'IFS= read -r s; eval "$s"')";

// Runs this build of ddprun from the launcher's path, from the user's cache or from PATH, and puts
// it in the cache if none has it. It is the same for every job, and its data follows it as lines of
// input. The rename makes racing installations safe, and the lock spares them the transfer.
constexpr std::string_view remote_script = R"sh(
IFS= read -r path; read -r id machine;
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ddprun; own=$cache/$id/bin/ddprun;
try() { [ "$("$1" --build-id 2>/dev/null </dev/null)" = "$id" ] && exec "$1" --as-node 9>&-; };
give_up() {
  for each in "$path" ddprun; do
    "$each" --version >/dev/null 2>&1 </dev/null && exec "$each" --as-node 9>&-;
  done;
  echo "$1" >&2; exit 127;
};
try "$path"; try "$own"; try ddprun;
[ "$(uname -m)" = "$machine" ] || give_up "it is $(uname -m), where this ddprun is for $machine";
if [ ! -e "$own" ]; then
  [ -d "${XDG_CACHE_HOME:-$HOME}" ] && mkdir -p "$cache" && touch "$cache/lock" ||
    give_up "$cache cannot be written";
  printf '\nddprun: installing\n';
  exec 9>>"$cache/lock"; flock -w 300 9 2>/dev/null;
  try "$own";
  new=$(mktemp -d "$cache/new.XXXXXX") && mkdir "$new/root" || give_up "$cache cannot be written";
  trap 'rm -rf "$new"' EXIT; trap exit HUP PIPE TERM;
  printf '\nddprun: send me\n';
  read -r size hash;
  head -c "$size" >"$new/archive" || exit;
  [ "$(sha256sum <"$new/archive")" = "$hash  -" ] ||
    { echo "the copy of ddprun has the wrong checksum" >&2; exit 1; };
  tar -xzmf "$new/archive" --no-same-owner -C "$new/root" || exit;
  mv -T "$new/root" "$cache/$id" 2>/dev/null; rm -rf "$new";
  try "$own";
fi;
give_up "this ddprun does not run there: $("$own" --build-id 2>&1 </dev/null | tail -n 1)"
)sh";

LoginCommand through_ssh(const NodeAddress& node, const std::string& program) {
  // These overrule the user's ssh config only where it would break the link or wait for a person.
  std::vector<std::string> words{"ssh", "-T", "-oBatchMode=yes", "-oRemoteCommand=none"};
  if (!node.user.empty()) words.insert(words.end(), {"-l", node.user});
  if (node.port) words.insert(words.end(), {"-p", std::to_string(*node.port)});
  words.insert(words.end(), {"--", node.host, std::string(remote_command)});
  utsname system{};
  uname(&system);
  return {
      {.arguments = std::move(words)},
      fmt::format("{}\n{}\n{} {}\n", replaced(remote_script, "\n", " "),
                  contains(program, "\n") ? "" : program, build_id(), std::string(system.machine))};
}

}  // namespace

LoginCommand login_command(const NodeAddress& node, const Installation& installation) {
  const std::string& program = installation.program;
  LoginCommand login{{.arguments = {program, std::string(node_word)}}};
  Command& command = login.command;
  if (node.way == NodeAddress::Way::ssh) login = through_ssh(node, program);
  command.environment = environment_entries();
  if (node.way == NodeAddress::Way::srun) {
    command.arguments.insert(
        command.arguments.begin(),
        {"srun", "--jobid=" + node.slurm_job, "--nodelist=" + node.host, "--overlap", "--nodes=1",
         "--ntasks=1", "--immediate=10", "--mpi=none", "--unbuffered"});
    // Those of an allocation that this shell is in would describe the wrong job.
    std::erase_if(command.environment, [](const std::string& entry) {
      return entry.starts_with("SLURM_") && !entry.starts_with("SLURM_CONF");
    });
  }
  const std::string& name = command.arguments.front();
  command.path = find_on_path(name, environment_variable("PATH")).value_or(name);
  return login;
}

Departure explain_failed_login(const NodeAddress& node, int code, const std::string& last_words) {
  constexpr int ssh_failed = 255;
  if (node.way != NodeAddress::Way::ssh) return {last_words};
  if (code == exit_code::not_found) {
    return {"ddprun was not found there, and cannot be copied there: " + last_words,
            "install ddprun " DDPRUN_VERSION
            " there, from the wheel for its architecture (scripts/wheel builds it), on the PATH "
            "that ssh gives to commands"};
  }
  if (code != ssh_failed)
    return {
        last_words,
        "check that the home there has room, and that this release of ddprun runs on that host"};
  if (contains(last_words, "Permission denied")) {
    return {
        "the login was refused: " + last_words,
        "ddprun cannot type a password: set up a key with ssh-copy-id, or load it with ssh-add"};
  }
  if (contains(last_words, "Host key verification failed"))
    return {last_words, "log in to it once by hand, to check and accept its key"};
  return {.how = last_words,
          .advice = "check the name, and that the host is up and runs sshd",
          .was_turned_away = contains(last_words, "Connection closed by") ||
                             contains(last_words, "Connection reset by")};
}

}  // namespace ddprun
