"""Random faults on four test hosts, under a job that has to reach its end from checkpoints."""

import collections
import contextlib
import os
import random
import re
import signal
import time

from harness.paths import DDPRUN, TRAIN, WORKERS
from harness.processes import Job, children_of, wait_until

NODE_TIMEOUT = 3
TRAINING = """echo ready $RANK ${$}
exec "$0" --generated --hidden 32 --batch-size 64 --schedule constant --steps "$(cat steps)" "$@"
"""
SAVING = ["--checkpoint-dir", "saved", "--checkpoint-every", 50]
PROGRAMS = {
    "train": ["sh", "-c", TRAINING, TRAIN, *SAVING],
    "torch": ["--preload", "torch,torch._dynamo", WORKERS / "torch_resumable.py"],
}
FAULTS = ["worker kill", "agent kill", "partition"]


class Chaos:
    def __init__(self, launcher, network, program, seed):
        self.launcher, self.program = launcher, program
        self.random = random.Random(seed)
        self.tally = collections.Counter()
        self.directory = launcher.directory
        self._set_steps(10**9)
        key = self.directory / "key"
        launcher.command("keygen", key)
        server_host, *self.hosts = network.add("server", "gpu1", "gpu2", "gpu3", "gpu4")
        listen = ["rendezvous", "--listen", ":29400", "--key-file", key]
        self.server = launcher.spawn([*server_host.enter, DDPRUN, *listen])
        self.server.wait_for("listening on")
        self.flags = ["--nnodes", "2:4", "--max-restarts", 1000, "--key-file", key]
        self.flags += ["--rdzv-endpoint", f"{server_host.address}:29400"]
        self.flags += ["--node-timeout", NODE_TIMEOUT, "--rdzv-conf", "last_call_timeout=1"]
        self.every_agent = []
        self.agents = [self._start_agent(host) for host in self.hosts]

    def __repr__(self):
        return repr(Job(self.agents))

    def run(self, faults):
        """Returns the job's report."""
        self._wait_for_workers()
        is_recovering = False
        for number in range(faults):
            fault = FAULTS[number] if number < len(FAULTS) else self.random.choice(FAULTS)
            if is_recovering:
                fault = self.random.choice(FAULTS[1:])
            if fault == "worker kill":
                endings = self._kill_worker()
            elif fault == "agent kill":
                self._kill_agent(self.random.randrange(4))
            else:
                self._cut_off(self.random.choice(self.hosts))
            self.tally[fault] += 1
            self.tally["during recovery"] += is_recovering
            is_recovering = fault == "worker kill" and self.random.random() < 0.7
            if is_recovering:
                wait_until(lambda before=endings: self._endings() > before, self)
            elif self.random.random() < 0.7:
                self._wait_for_workers()
                time.sleep(self.random.uniform(0, 1.5))
        return self._let_it_end()

    def _start_agent(self, host):
        agent = self.launcher.start(*self.flags, *PROGRAMS[self.program], prefix=host.enter)
        self.every_agent.append(agent)
        return agent

    def _set_steps(self, steps):
        (self.directory / "steps.new").write_text(str(steps))
        (self.directory / "steps.new").rename(self.directory / "steps")

    def _endings(self):
        """A kill in an attempt that is already ending is followed only by the next start."""
        signs = "failed after|grows|gone on|starts rank"
        return sum(len(re.findall(signs, each.stderr)) for each in self.every_agent)

    def _workers(self):
        """Those that have said that they are ready, and still run."""
        found = []
        for agent in self.agents:
            assert agent.process.poll() is None, self
            ready = re.findall(r"ready \d+ (\d+)", agent.stdout)
            with contextlib.suppress(OSError, IndexError):
                found += set(map(int, ready)) & set(children_of(children_of(agent.pid)[0]))
        return found

    def _wait_for_workers(self):
        workers = []
        wait_until(lambda: workers.extend(self._workers()) or workers, self)
        return workers

    def _kill_worker(self):
        while True:
            pid = self.random.choice(self._wait_for_workers())
            endings = self._endings()
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, self.random.choice([signal.SIGKILL, signal.SIGSEGV]))
                wait_until(lambda pid=pid: pid not in self._workers(), "the worker to die")
                return endings

    def _kill_agent(self, index):
        self.agents[index].signal(signal.SIGKILL)
        self.agents[index].wait()
        time.sleep(self.random.uniform(0, 1))
        self.agents[index] = self._start_agent(self.hosts[index])

    def _cut_off(self, host):
        host.filter_input("drop")
        time.sleep(self.random.uniform(0.5, 2.5) * NODE_TIMEOUT)
        host.filter_input()

    def _let_it_end(self):
        for agent in self.agents:
            agent.wait_for("starts rank|spare|next resize")
        if self.program == "train":
            wait_until(lambda: any(self.directory.glob("saved/step-*")), "a checkpoint")
            newest = max(self.directory.glob("saved/step-*")).stem
            self._set_steps(int(newest.removeprefix("step-")) + 300)
            self._kill_worker()
        else:
            wait_until((self.directory / "checkpoint.pt").exists, "a checkpoint")
            (self.directory / "enough").touch()
        report = Job(self.agents).agreed(0)
        self.server.signal(signal.SIGTERM)
        assert self.server.wait() == 0
        assert self.server.stderr.count("started") == 1, self.server
        assert len(report["earlier_attempts"]) == report["attempts"] - 1

        output = "".join(agent.stdout for agent in self.every_agent)
        if self.program == "train":
            assert "resumed at step" in output and "skipped" not in output
            assert float(re.findall(r"test accuracy (\S+)", output)[-1]) > 0.8
        else:
            assert float(re.findall(r"off by (\S+)", output)[-1]) < 1e-9
        assert self.launcher.survivors() == {}
        return report
