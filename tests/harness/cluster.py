"""A login host and three nodes, with a real Slurm and a real sshd. It needs root.

The servers are the packages that scripts/test unpacked, laid over /usr where only these hosts see
them. Their /etc and /run are private too, so no site's Slurm, key or ssh config is in reach.
"""

import contextlib
import os
import subprocess
import uuid

from harness import cgroups
from harness.hosts import Network
from harness.paths import UNPACKED
from harness.processes import wait_until

NODES = 3
ALICE = 61000  # the id of an ordinary user, who has no home on these hosts
SLURM_CONF = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
MailProg=/bin/true
AuthInfo=socket={directory}/munge/socket
StateSaveLocation={directory}/slurmctld
SlurmdSpoolDir={directory}/spool-%n
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=20
GresTypes=gpu
{tracking}
NodeName=node[1-3] CPUs=16 RealMemory=16000 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES PriorityTier=1
PartitionName=gentle Nodes=ALL PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
WITHOUT_CGROUPS = "ProctrackType=proctrack/linuxproc\nSelectTypeParameters=CR_CPU"
WITH_CGROUPS = """
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup,task/affinity
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
"""
CGROUP_CONF = """
CgroupPlugin=cgroup/v1
CgroupAutomount=no
ConstrainDevices=yes
ConstrainRAMSpace=yes
ConstrainSwapSpace=yes
"""
CONTROLLERS = ("cpuacct", "devices", "freezer", "memory")
SSHD_CONF = """
HostKey {directory}/host_key
AuthorizedKeysFile {directory}/%u_key.pub
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PidFile none
"""
SSH_CONF = """
Host alias
  HostName node2
Host *
  IdentityFile {directory}/%u_key
  IdentitiesOnly yes
  GlobalKnownHostsFile {directory}/known_hosts
  UserKnownHostsFile /dev/null
  KexAlgorithms curve25519-sha256
"""


def can_have_cgroups():
    """Slurm's plug-in for cgroup v2 would need systemd on every node."""
    return all(map(cgroups.own_cgroup, CONTROLLERS))


class Cluster(Network):
    def __init__(self, directory, has_cgroups, nodes=NODES):
        """With another number of nodes, it has no Slurm."""
        super().__init__(directory, as_root=True)
        self.has_cgroups = has_cgroups
        self._cgroups = []
        self._servers_by_log = {}
        directory.chmod(0o711)  # every user needs munge's socket
        self._lay_out_files()
        self.login, *self.nodes = self.add("login", *(f"node{n + 1}" for n in range(nodes)))
        for host in self.hosts:
            host.know_names(*(f"{each.ip_address} {each.name}" for each in self.hosts))
            host.run("sh", "-c", "mount -t tmpfs -o mode=755 tmpfs /run && mkdir /run/sshd")
        self._start_sshd()
        if nodes == NODES:
            self._start_slurm()

    def _lay_out_files(self):
        etc = self.directory / "etc"
        files = {
            "passwd": f"root:x:0:0::{self.directory}:/bin/bash\n"
            "sshd:x:99:99::/run/sshd:/bin/false\nnobody:x:65534:65534::/:/bin/sh\n"
            f"alice:x:{ALICE}:{ALICE}::/home/absent:/bin/bash\n",
            "slurm/slurm.conf": SLURM_CONF.format(
                directory=self.directory,
                tracking=WITH_CGROUPS if self.has_cgroups else WITHOUT_CGROUPS,
            ),
            "slurm/cgroup.conf": CGROUP_CONF,
            "slurm/gres.conf": f"Name=gpu File={self.directory}/gpu[0-3]\n",
            "slurm/plugstack.conf": "",
            "ssh/ssh_config": SSH_CONF.format(directory=self.directory),
            "ssh/sshd_config": SSHD_CONF.format(directory=self.directory),
            "nsswitch.conf": (self.directory / "nsswitch.conf").read_text(),
        }
        for name, text in files.items():
            (etc / name).parent.mkdir(parents=True, exist_ok=True)
            (etc / name).write_text(text)
        # Installing the packages would have made these links.
        sbin = self.directory / "usr/sbin"
        sbin.mkdir(parents=True)
        for program in UNPACKED.glob("sbin/*-wlm"):
            (sbin / program.name.removesuffix("-wlm")).symlink_to(program.name)
        for upper, point in ((f"{sbin.parent}:{UNPACKED}", "/usr"), (etc, "/etc")):
            self.run("mount", "-t", "overlay", "-o", f"lowerdir={upper}:{point}", "overlay", point)
        # Slurm sets CUDA_VISIBLE_DEVICES only for devices. No driver has this number, so opening
        # one fails with ENXIO where it is allowed, and with EPERM where it is hidden.
        for gpu in range(4):
            self.run("mknod", self.directory / f"gpu{gpu}", "c", 240, gpu)

    def _in_own_cgroups(self):
        """A command prefix, behind which a node has cgroup hierarchies to itself."""
        prefix, mounts = [], "mount -t tmpfs tmpfs /sys/fs/cgroup && cd /sys/fs/cgroup"
        for name in CONTROLLERS:
            self._cgroups.append(cgroups.own_cgroup(name) / f"ddprun-test-{uuid.uuid4().hex[:8]}")
            self._cgroups[-1].mkdir()
            prefix += cgroups.entering(self._cgroups[-1])
            mounts += f" && mkdir {name} && mount -t cgroup -o {name} cgroup {name}"
        return [*prefix, "unshare", "--cgroup", "sh", "-c", f'({mounts}) && exec "$@"', "sh"]

    def _serve(self, host, *command, prefix=()):
        path = self.directory / f"{command[0]}-{host.name}.log"
        program = f"/usr/sbin/{command[0]}"
        words = [*host.enter, *prefix, "env", "-i", program, *map(str, command[1:])]
        with open(path, "wb") as log:
            # A core dump goes to the working directory, which must not be the checkout.
            self._servers_by_log[path] = subprocess.Popen(
                words, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _check_servers(self):
        for log, server in self._servers_by_log.items():
            assert server.poll() is None, f"{log.stem} died:\n{log.read_text()[-2000:]}"

    def _start_sshd(self):
        for key in ("host_key", "root_key", "alice_key"):
            self.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.directory / key)
        os.chown(self.directory / "alice_key", ALICE, ALICE)
        public = (self.directory / "host_key.pub").read_text()
        (self.directory / "known_hosts").write_text(f"* {public}")
        for node in self.nodes:
            self._serve(node, "sshd", "-D", "-e")
            log = self.directory / f"sshd-{node.name}.log"
            wait_until(lambda log=log: "listening" in log.read_text(), "sshd")

    def _start_slurm(self):
        munge = self.directory / "munge"
        munge.mkdir()
        self.run("/usr/sbin/mungekey", "--keyfile", munge / "key")
        paths = [f"--{name}-file={munge}/{name}" for name in ("key", "pid", "seed")]
        self._serve(self.login, "munged", "-F", "--force", f"--socket={munge}/socket", *paths)
        wait_until((munge / "socket").exists, "munged")
        self._serve(self.login, "slurmctld", "-D", "-c")
        for node in self.nodes:
            prefix = self._in_own_cgroups() if self.has_cgroups else ()
            self._serve(node, "slurmd", "-D", prefix=prefix)
        self.wait_until_idle()

    def try_slurm(self, *command):
        words = [*self.login.enter, "env", "-i", "PATH=/usr/bin", *map(str, command)]
        return subprocess.run(words, capture_output=True, text=True)

    def slurm(self, *command):
        done = self.try_slurm(*command)
        assert done.returncode == 0, done
        return done.stdout.strip()

    def cancel(self, *filters):
        for user in ("root", "alice"):
            self.try_slurm("scancel", f"--user={user}", *filters)

    def wait_until_idle(self):
        def are_idle():
            self._check_servers()
            states = self.try_slurm("sinfo", "-hN", "-p", "all", "-o", "%t")
            return states.stdout.split() == ["idle"] * NODES

        wait_until(are_idle, "idle nodes")

    def launchers(self):
        """The names of ddprun's own processes, on any host."""
        names = self.output("sh", "-c", "cat /proc/[0-9]*/comm 2>/dev/null; true").split()
        return [name for name in names if name in ("ddprun", "ddp-keeper", "ssh", "srun")]

    def agent_of(self, worker_pid):
        pid = worker_pid
        for _ in ("keeper", "agent"):
            pid = self.output("awk", "/^PPid/ { print $2 }", f"/proc/{pid}/status").strip()
        return pid

    def signal(self, pid, number):
        """For a pid as a process on these hosts printed it."""
        self.run("bash", "-c", f"kill -{int(number)} {int(pid)}")

    def close(self):
        super().close()
        for server in self._servers_by_log.values():
            server.wait()
        for top in self._cgroups:
            wait_until(lambda top=top: _remove_cgroups(top), f"{top} to empty")


def _remove_cgroups(top):
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not top.exists()
