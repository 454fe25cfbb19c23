"""What the clusters of Grid Engine, PBS and Flux share: a login host and three nodes, as root."""

import re
import subprocess

from harness.hosts import Network
from harness.processes import wait_until

NODES = ("node1", "node2", "node3")


class Scheduler(Network):
    """A subclass has `start`, `submit` and `cancel`, and names the programs that serve a job."""

    helpers = frozenset()

    def __init__(self, directory):
        super().__init__(directory, as_root=True)
        self.variables = []
        self._servers = []
        try:
            self.run("mount", "-t", "tmpfs", "tmpfs", "/run")
            self.start()
        except BaseException:
            self.close()
            raise

    def lay_over_etc(self, **files):
        """Root's home is the cluster's folder."""
        etc = self.directory / "etc"
        etc.mkdir()
        root = f"root:x:0:0::{self.directory}:/bin/sh\n"
        (etc / "passwd").write_text(root + files.pop("passwd", ""))
        (etc / "nsswitch.conf").write_text((self.directory / "nsswitch.conf").read_text())
        for name, text in files.items():
            (etc / name).write_text(text)
        self.lay_over(etc, "/etc")

    def lay_over(self, upper, point):
        self.run("mount", "-t", "overlay", "-o", f"lowerdir={upper}:{point}", "overlay", point)

    def add_hosts(self):
        self.login, *self.nodes = self.add("login", *NODES)
        for host in self.hosts:
            host.know_names(*(f"{each.ip_address} {each.name}" for each in self.hosts))

    def serve(self, host, *command):
        """In a session of its own, because the tests' process group spans the pid namespace."""
        with open(self.directory / f"{host.name}.log", "ab") as log:
            words = [*host.enter, "setsid", "env", "-i", *self.variables, *map(str, command)]
            self._servers.append(
                subprocess.Popen(
                    words, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            )

    def words(self, *command):
        return [*self.login.enter, "setsid", "env", *self.variables, *map(str, command)]

    def try_to(self, *command):
        return subprocess.run(self.words(*command), capture_output=True, text=True)

    def ask(self, *command):
        done = self.try_to(*command)
        assert done.returncode == 0, done
        return done.stdout

    def leftovers(self):
        """The names of jobs' processes on all hosts."""
        names = self.output("sh", "-c", "cat /proc/[0-9]*/comm 2>/dev/null; true").split()
        return {"ddprun", "ddp-keeper", "sleep", "python", *self.helpers} & set(names)

    def close(self):
        super().close()
        for server in self._servers:
            server.wait()


class SubmittedJob:
    """A script that has the variables and the directory that the test's ddprun would have."""

    def __init__(self, ddprun, scheduler, nodes, body, options):
        file = ddprun.directory / f"job{len(ddprun.nodes)}.out"
        file.touch()
        script = ddprun.script(f"{file.stem}.sh", f"#!/bin/sh\ncd {ddprun.directory}\n{body}\n")
        words = scheduler.submit(nodes, file, options.split())
        submit = ddprun.spawn(scheduler.words(*words, script))
        assert submit.wait() == 0, submit
        self.file = file
        self.id = submit.stdout.strip().partition(".")[0]

    @property
    def output(self):
        return self.file.read_text()

    def __repr__(self):
        return self.output

    def wait_for(self, pattern, count=1):
        wait_until(lambda: len(re.findall(pattern, self.output, re.M)) >= count, self)
        return re.findall(pattern, self.output, re.M)
