"""Test hosts: network, host-name and mount namespaces on one private bridge.

They can reach nothing else. By default they live in a user namespace and need no privileges. For
servers that need the real root, they live in a pid namespace instead, which ends with its holder.
"""

import contextlib
import subprocess

from harness.paths import NFT
from harness.processes import children_of, wait_until


def why_unavailable():
    probe = subprocess.run(
        ["unshare", "--user", "--map-root-user", "--net", "true"], capture_output=True
    )
    return probe.stderr.decode().strip() if probe.returncode else None


class Namespace:
    """Held open by a process that ends when its input closes, also if the tests are killed."""

    def __init__(self, create, outer):
        # Bash reaps orphans while it waits, as a pid 1 must.
        command = [*create, "bash", "-c", "echo $$; cat; exit"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.inner_pid = int(self.holder.stdout.readline())
        self.outer = outer
        target = children_of(self.holder.pid)[0] if "--pid" in outer else self.holder.pid
        self.enter = [
            "nsenter",
            f"--target={target}",
            *outer,
            "--net",
            "--uts",
            "--mount",
            "--wd=.",
        ]

    def run(self, *command, text=None):
        subprocess.run([*self.enter, *map(str, command)], input=text, text=True, check=True)

    def output(self, *command):
        return subprocess.check_output([*self.enter, *command], text=True)

    def ip(self, *commands):
        self.run("ip", "-batch", "-", text="\n".join(commands))

    def close(self):
        self.holder.communicate()


class Host(Namespace):
    def __init__(self, network, number, name, ipv6):
        super().__init__([*network.enter, "unshare", "--net", "--uts", "--mount"], network.outer)
        self.name = name
        self.ip_address = f"fd00:211::{number}" if ipv6 else f"10.211.0.{number}"
        self.address = f"[{self.ip_address}]" if ipv6 else self.ip_address
        network.ip(
            f"link add port{number} type veth peer name eth0 netns {self.inner_pid}",
            f"link set port{number} master bridge0 up",
        )
        suffix = "/64 dev eth0 nodad" if ipv6 else "/24 dev eth0"
        self.ip("link set lo up", f"address add {self.ip_address}{suffix}", "link set eth0 up")
        self.run("hostname", name)
        self.wait_until_running("eth0")
        self.hosts_file = network.directory / f"hosts-{number}"
        self.know_names()
        self.run("mount", "--bind", self.hosts_file, "/etc/hosts")

    def know_names(self, *lines):
        """By default a host knows only its own name, as 127.0.1.1, like a fresh Ubuntu."""
        lines = lines or [f"127.0.1.1 {self.name}"]
        self.hosts_file.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))

    def add_dead_end(self, name, address):
        """A running interface with nothing behind it."""
        other_end = f"x{name}"
        self.ip(
            f"link add {name} type veth peer name {other_end}",
            f"link set {other_end} addrgenmode none up",
            f"address add {address} dev {name}",
            f"link set {name} up",
        )
        self.wait_until_running(name)

    def wait_until_running(self, name):
        wait_until(lambda: "state UP" in self.output("ip", "link", "show", name), f"{name} to run")

    def limit_rate(self, rate):
        """For what this host sends."""
        self.run("tc", *f"qdisc add dev eth0 root tbf rate {rate} burst 32kb limit 100kb".split())

    def filter_input(self, *rules):
        """Replaces the host's firewall. With no rules, everything passes."""
        chain = "type filter hook input priority 0; iif lo accept; " + "".join(
            f"{rule}; " for rule in rules
        )
        self.run(
            NFT,
            "-f",
            "-",
            text=f"flush ruleset\ntable inet test {{\nchain input {{ {chain}}}\n}}\n",
        )


class Network(Namespace):
    def __init__(self, directory, as_root=False):
        if as_root:
            create, outer = ["--pid", "--fork", "--mount-proc", "--ipc"], ["--pid", "--ipc"]
        else:
            create, outer = ["--user", "--map-root-user"], ["--user", "--preserve-credentials"]
        super().__init__(["unshare", *create, "--net", "--uts", "--mount"], outer)
        self.directory = directory
        self.hosts = []
        # No name server: a look-up fails at once, and sends nothing.
        (directory / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self.run("mount", "--bind", directory / "nsswitch.conf", "/etc/nsswitch.conf")
        self.ip("link add bridge0 type bridge", "link set bridge0 up")

    def add(self, *names, ipv6=False):
        for name in names:
            self.hosts.append(Host(self, len(self.hosts) + 1, name, ipv6))
        return self.hosts[-len(names) :]

    def close(self):
        for host in self.hosts:
            host.close()
        super().close()


@contextlib.contextmanager
def hidden(host, directory):
    host.run("mount", "-t", "tmpfs", "tmpfs", directory)
    try:
        yield
    finally:
        host.run("umount", "--lazy", directory)
