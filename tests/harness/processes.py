"""Real ddprun processes, and proof that nothing of theirs is left."""

import contextlib
import ctypes
import itertools
import json
import os
import random
import re
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from pathlib import Path

from harness.paths import DDPRUN, PYTHON

# Seconds. Lower it to see a hang sooner.
PATIENCE = int(os.environ.get("DDPRUN_TEST_PATIENCE", "90"))
SYS_PIDFD_OPEN = 434
MARKER = "DDPRUN_TEST_MARKER"
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"
# Whatever of these the tests were started with must not steer the launcher.
FOREIGN = (
    "PET_",
    "ROCR_",
    "HIP_",
    *("KUBERNETES_", "JOB_COMPLETION_INDEX", "LWS_", "PBS_", "SGE_", "FLUX_", "SKYPILOT_", "SM_"),
    "TORCHELASTIC_",
    "CUDA_",
    "NCCL_",
    "GLOO_",
    "SLURM_",
    "OMP_",
    "PYTHON",
    "MASTER_",
    "DDPRUN_KEY",
)


def own_ports():
    """Below the ephemeral range, so that no outgoing connection takes one, and apart from those of
    the tests that run beside this one, which may leave theirs unbound for a while."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    ports = range(20000, 29000)[worker :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
    return itertools.cycle(random.sample(ports, len(ports)))


PORTS = own_ports()


def free_port():
    while True:
        port = next(PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, what):
    """For conditions that raise no event, such as the state of a file."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)


def has_exited(pid, within):
    # conda-forge's Python is built without os.pidfd_open.
    pidfd = ctypes.CDLL(None).syscall(SYS_PIDFD_OPEN, pid, 0)
    if pidfd < 0:
        return True
    # Unlike select, poll takes descriptors over 1023.
    watch = select.poll()
    watch.register(pidfd)
    ended = watch.poll(1000 * max(within, 0))
    os.close(pidfd)
    return bool(ended)


def wait_for_exit(pid, context=""):
    assert has_exited(pid, PATIENCE), f"pid {pid} did not exit {context}"


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for each in lists for child in each.read_text().split()]


def threads_of(pid):
    return sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda thread: int(thread.name))


def cpu_seconds(threads):
    return sum(int((each / "schedstat").read_text().split()[0]) for each in threads) / 1e9


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def json_lines(output):
    """What the workers printed as JSON, by rank."""
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return sorted(rows, key=lambda row: int(row["RANK"]))


class Node:
    """One running ddprun, with its output gathered as it comes. Its two streams keep no order
    between them, so until it has ended, `wait_for` each text."""

    def __init__(self, command, report_file, **popen_options):
        self.report_file = report_file
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        self.process = subprocess.Popen(command, start_new_session=True, **options | popen_options)
        self.pid = self.process.pid
        self.raw = {"stdout": bytearray(), "stderr": bytearray()}
        self._changed = threading.Condition()
        self._open = {name for name in self.raw if getattr(self.process, name)}
        for name in list(self._open):
            threading.Thread(target=self._gather, args=(name,), daemon=True).start()

    def _gather(self, name):
        with getattr(self.process, name) as pipe:
            while True:
                chunk = pipe.read1(1 << 16)
                with self._changed:
                    self.raw[name] += chunk
                    if not chunk:
                        self._open.discard(name)
                    self._changed.notify_all()
                if not chunk:
                    return

    @property
    def stdout(self):
        return self.raw["stdout"].decode(errors="replace")

    @property
    def stderr(self):
        return self.raw["stderr"].decode(errors="replace")

    def __repr__(self):
        return f"\n--- stdout\n{self.stdout[-3000:]}\n--- stderr\n{self.stderr[-6000:]}"

    def wait_for(self, pattern, count=1):
        """Returns the matches, once the output holds that many."""

        def matches():
            return re.findall(pattern, self.stdout + self.stderr, re.MULTILINE)

        with self._changed:
            self._changed.wait_for(lambda: len(matches()) >= count or not self._open, PATIENCE)
            assert len(matches()) >= count, f"never saw {pattern!r}: {self}"
            return matches()

    def wait(self):
        if self.process.returncode is None:
            wait_for_exit(self.pid, self)
        with self._changed:
            assert self._changed.wait_for(lambda: not self._open, PATIENCE), self
        assert "Sanitizer" not in self.stderr and "runtime error:" not in self.stderr, self
        return self.process.wait()

    def signal(self, number):
        self.process.send_signal(number)

    @property
    def verdict(self):
        """The closing block."""
        start = re.search(r"^ddprun: job (failed|stopped|succeeded)", self.stderr, re.MULTILINE)
        assert start, self
        return self.stderr[start.start() :]

    @property
    def report(self):
        return json.loads(self.report_file.read_bytes().decode("utf-8"))

    def json_lines(self):
        return json_lines(self.stdout)


class Job:
    """The nodes of one job."""

    def __init__(self, nodes):
        self.nodes = nodes

    def __getitem__(self, index):
        return self.nodes[index]

    def __repr__(self):
        return "".join(f"\n=== node {index}{node}" for index, node in enumerate(self.nodes))

    def ready(self, per_node):
        """Waits for each worker's "ready RANK PID", and returns the pids by rank."""
        found = (node.wait_for(r"ready (\d+) (\d+)", per_node) for node in self.nodes)
        return {int(rank): int(pid) for matches in found for rank, pid in matches}

    def agreed(self, exit_code, **cause):
        """Checks that every node ends with this code and one verdict, and returns its report."""
        assert [node.wait() for node in self.nodes] == [exit_code] * len(self.nodes), self
        report = self[0].report
        for node in self.nodes[1:]:
            assert node.verdict == self[0].verdict, self
            assert node.report == report, self
        assert report["exit_code"] == exit_code
        assert {key: report["cause"][key] for key in cause} == cause, self
        return report


class Launcher:
    """Starts nodes, and marks their environment so that all their descendants can be found."""

    def __init__(self, directory):
        self.directory = directory
        self.nodes = []
        self.prefix = []
        self.marker = uuid.uuid4().hex
        # Short, because workers put Unix sockets there.
        self.scratch = Path(tempfile.mkdtemp())
        self.environment = {
            key: value for key, value in os.environ.items() if not key.startswith(FOREIGN)
        }
        # With an empty list, the tests behave alike on machines with and without GPUs.
        self.environment |= {
            MARKER: self.marker,
            "PYTHON_EXEC": str(PYTHON),
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.environment |= {"TMPDIR": str(self.scratch), "DDPRUN_CONFIG": os.devnull}
        self.environment |= {"XDG_STATE_HOME": str(directory / "state")}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_survivors()
        shutil.rmtree(self.scratch)

    def spawn(self, command, env=None, report_file=None, **popen_options):
        """A variable that is None in `env` is unset."""
        merged = self.environment | (env or {})
        environment = {key: str(value) for key, value in merged.items() if value is not None}
        options = {"cwd": self.directory, "env": environment} | popen_options
        words = [str(word) for word in (*self.prefix, *command)]
        self.nodes.append(Node(words, report_file, **options))
        return self.nodes[-1]

    def start(self, *arguments, prefix=(), subcommand="", **options):
        report_file = self.directory / f"report{len(self.nodes)}.json"
        command = [*prefix, DDPRUN, *subcommand.split(), "--report", report_file, *arguments]
        return self.spawn(command, report_file=report_file, **options)

    def run(self, *arguments, exit_code=0, **options):
        node = self.start(*arguments, **options)
        assert node.wait() == exit_code, node
        return node

    def command(self, *words, exit_code=0, **options):
        """Runs ddprun with just these words."""
        node = self.spawn([DDPRUN, *words], **options)
        assert node.wait() == exit_code, node
        return node

    def job(self, *arguments, nodes=2, workers=2, hosts=None, prefix=(), **options):
        """Nodes in rank order: on loopback, or one on each test host."""
        endpoint = f"{hosts[0].address}:29500" if hosts else f"127.0.0.1:{free_port()}"
        common = ["--nnodes", len(hosts) if hosts else nodes, "--nproc-per-node", workers]
        common += ["--rdzv-endpoint", endpoint]
        prefixes = [host.enter for host in hosts] if hosts else [prefix] * nodes
        return Job(
            [
                self.start(*common, "--node-rank", rank, *arguments, prefix=each, **options)
                for rank, each in enumerate(prefixes)
            ]
        )

    def script(self, name, text):
        path = self.directory / name
        path.write_text(text)
        if text.startswith("#!"):
            path.chmod(0o755)
        return path

    def go(self):
        """Lets the workers past UNTIL_GO."""
        (self.directory / "go").touch()

    def scratch_folders(self):
        return list(self.scratch.glob("ddprun-scratch-*"))

    def run_next_job(self):
        """It must remove the folder of an agent that was killed together with its keeper."""
        node = self.start(
            "sh", "-c", "echo ready; exec sleep 600", env={"CUDA_VISIBLE_DEVICES": ""}
        )
        node.wait_for("ready")
        wait_until(lambda: len(self.scratch_folders()) == 1, "abandoned folders to go")
        node.signal(signal.SIGTERM)
        node.wait()

    def survivors(self):
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"{MARKER}={self.marker}".encode() in (process / "environ").read_bytes():
                    found[int(process.name)] = (process / "cmdline").read_bytes().rstrip(b"\0")
        return found

    def kill_survivors(self):
        survivors = self.survivors()
        for pid in survivors:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for node in self.nodes:
            node.process.wait()
        return survivors
