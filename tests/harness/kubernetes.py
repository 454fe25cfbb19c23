"""A real Kubernetes of one node, with containerd, runc and CoreDNS. It needs root.

It has namespaces, cgroups and a root directory of its own, and reaches nothing else. There is no
scheduler and no registry: pods name their node, and mount their programs from the machine.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from harness import cgroups, kubernetes_files, processes
from harness.kubernetes_files import ADDRESS, NODE
from harness.paths import BUILD, ROOT
from harness.processes import Node, children_of, wait_until

PROGRAMS = ROOT / "build" / "kubernetes" / "bin"
READ_ONLY = sorted({ROOT, BUILD, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()})
# Without these the servers can touch neither the clock, the kernel nor devices.
DROPPED = "-sys_time,-sys_module,-sys_boot,-sys_rawio,-syslog"


def own_cgroups():
    """Each v1 hierarchy's directory, by its name under /sys/fs/cgroup."""
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        name = controllers.removeprefix("name=")
        if name and os.path.ismount(f"/sys/fs/cgroup/{name}"):
            found[name] = Path(f"/sys/fs/cgroup/{name}{path}")
    return found


def remove_children(group):
    for parent, children, _ in os.walk(group, topdown=False):
        for child in children:
            Path(parent, child).rmdir()


def why_unavailable():
    if os.geteuid() != 0:
        return "a kubelet needs root"
    if not (PROGRAMS / "kubelet").exists():
        return "Kubernetes comes from conda-forge; run scripts/test with micromamba on PATH"
    # Under v2, the cgroup that holds the tests can hand no controller down.
    groups = own_cgroups()
    if "cpu" not in groups or not all(os.access(each, os.W_OK) for each in groups.values()):
        return "the tests' kubelet needs cgroup v1, writable"
    return None


class Watch(Node):
    """Every state that the objects of one kind pass through, also those that are then deleted."""

    def states(self):
        return [json.loads(line)["object"] for line in self.stdout.split("\n")[:-1]]

    def until(self, condition, count=1):
        """Returns the first state that meets the condition, for each of that many objects."""

        def found():
            first = {}
            for state in filter(condition, self.states()):
                first.setdefault(state["metadata"]["uid"], state)
            return list(first.values())

        with self._changed:
            self._changed.wait_for(
                lambda: len(found()) >= count or not self._open, processes.PATIENCE
            )
            assert len(found()) >= count, f"never saw that state: {self}"
            return found()


class Kubernetes:
    def __init__(self, directory, caches_names=False):
        self.directory = directory
        self._children = []
        self._cleanup = contextlib.ExitStack()
        try:
            kubernetes_files.write(directory, PROGRAMS, caches_names)
            self._make_namespaces()
            self._start_servers()
        except BaseException:
            print(self.server_logs())
            self.close()
            raise

    def _make_cgroup(self, parent):
        group = self._cleanup.enter_context(cgroups.child_of(parent))
        self._cleanup.callback(remove_children, group)
        return group

    def _make_namespaces(self):
        groups = {name: self._make_cgroup(parent) for name, parent in own_cgroups().items()}
        if "cpuset" in groups:
            for name in ("cpuset.cpus", "cpuset.mems"):
                (groups["cpuset"] / name).write_text((groups["cpuset"].parent / name).read_text())
        # A cgroup competes like one process, and this one holds many.
        (groups["cpu"] / "cpu.shares").write_text("4096")
        self.cgroups = list(groups.values())
        joining = ["sh", "-c", "".join(f"echo 0 >{each}/cgroup.procs && " for each in self.cgroups)]
        joining[-1] += 'exec "$@"'
        command = [*joining, "sh", "unshare", "--pid", "--fork", "--kill-child", "--cgroup"]
        command += ["--ipc", "--net", "--uts", "--mount", "bash"]
        command += [Path(__file__).with_name("kubernetes_root.sh"), self.directory]
        command += [word for path in READ_ONLY for word in ("--read", path)]
        command += [word for name, path in groups.items() for word in ("--cgroup", path, name)]
        # Everything ends when this one's input closes, also if the tests are killed.
        command += ["bash", "-c", "echo; cat; exit"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._cleanup.callback(self._end, holder)
        assert holder.stdout.readline(), "the cluster's root could not be made"
        self.enter = [*joining, "sh", "nsenter", "--all", f"--target={children_of(holder.pid)[0]}"]
        self.enter += ["setpriv", f"--bounding-set={DROPPED}", "env", "-i", "HOME=/tmp"]
        self.enter += [f"PATH={PROGRAMS}:/usr/bin:/usr/sbin", "KUBECONFIG=/etc/kubeconfig"]
        self.run("hostname", NODE)
        links = ["link set lo up", "link add pods address 02:00:00:00:00:01 type bridge"]
        links += [f"address add {ADDRESS}/16 dev pods", "link set pods up"]
        self.run("ip", "-batch", "-", text="\n".join(links))

    def _end(self, holder):
        holder.stdin.close()
        for child in self._children:
            child.wait()
        holder.wait()
        holder.stdout.close()

    def _serve(self, name):
        with open(self.directory / f"{name}.log", "w") as log:
            command = [*self.enter, name, *kubernetes_files.ARGUMENTS[name].split()]
            self._children.append(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )
        return self._children[-1]

    def _wait_for_log(self, server, name, text):
        log = self.directory / f"{name}.log"
        wait_until(lambda: server.poll() is not None or text in log.read_text(), name)
        assert server.poll() is None, f"{name} ended"

    def _succeeds(self, *command):
        return subprocess.run([*self.enter, *command], capture_output=True).returncode == 0

    def _start_servers(self):
        etcd, containerd = self._serve("etcd"), self._serve("containerd")
        self._wait_for_log(etcd, "etcd", "serving insecure client requests")
        api = self._serve("kube-apiserver")
        self._wait_for_log(containerd, "containerd", "successfully booted")
        self.run(
            *"ctr --namespace k8s.io images import --snapshotter native /etc/image.tar".split()
        )
        self._wait_for_log(api, "kube-apiserver", "Resetting endpoints for master service")
        wait_until(lambda: self._succeeds("kubectl", "get", "--raw", "/readyz"), "the API server")
        for name in ("kube-controller-manager", "kubelet", "coredns"):
            self._serve(name)
        self.watch("/api/v1/nodes").until(lambda node: "Ready" in conditions(node))
        self.watch("/api/v1/namespaces/default/serviceaccounts").until(bool)

    def run(self, *command, text=None):
        done = subprocess.run(
            [*self.enter, *map(str, command)], input=text or "", text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def follow(self, *words, kind=Node):
        """A kubectl that goes on printing."""
        node = kind([*self.enter, "kubectl", *words], None)
        self._children.append(node.process)
        return node

    def watch(self, path):
        return self.follow("get", "--raw", f"{path}?watch=1", kind=Watch)

    def server_logs(self):
        logs = sorted(self.directory.glob("*.log"))
        return "".join(f"\n=== {log.stem}\n{log.read_text()[-3000:]}" for log in logs)

    def close(self):
        self._cleanup.close()


def conditions(state):
    """Those that hold, by type."""
    listed = state.get("status", {}).get("conditions", [])
    return {each["type"]: each for each in listed if each["status"] == "True"}
