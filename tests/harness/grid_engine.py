"""Three nodes with a real Grid Engine, whose master is on a fourth host. It needs root.

The packages that scripts/test unpacked are laid over /usr where only these hosts see them.
"""

import re
import subprocess

from harness.hosts import Network
from harness.paths import ROOT
from harness.processes import wait_until

UNPACKED = ROOT / "build" / "grid-engine"
NODES = ("node1", "node2", "node3")
# Each gives a job one slot on each node.
ENVIRONMENTS = {
    "nodes": {},
    "tasks": {"job_is_first_task": "FALSE"},  # the script leaves the first node's slot free
    "loose": {"control_slaves": "FALSE"},  # the job can start no tasks
}


def changed(text, **values):
    """A Grid Engine configuration, with other values for some of its lines."""
    text = re.sub(r"\\\n\s*", "", text)
    for name, value in values.items():
        text, count = re.subn(rf"(?m)^{name}\s.*", f"{name} {value}", text)
        assert count == 1, name
    return text


class GridEngine(Network):
    def __init__(self, directory):
        super().__init__(directory, as_root=True)
        self.root = directory / "root"
        self.variables = [f"SGE_ROOT={self.root}", "SGE_CELL=default", "PATH=/usr/bin:/usr/sbin"]
        self.variables += ["SGE_QMASTER_PORT=6444", "SGE_EXECD_PORT=6445"]
        self._servers = []
        try:
            self._lay_out_files()
            self.login, *self.nodes = self.add("login", *NODES)
            for host in self.hosts:
                host.know_names(*(f"{each.ip_address} {each.name}" for each in self.hosts))
            self._start_master()
            self._start_nodes()
        except BaseException:
            self.close()
            raise

    def _lay_out_files(self):
        etc = self.directory / "etc"
        etc.mkdir()
        (etc / "passwd").write_text(f"root:x:0:0::{self.directory}:/bin/sh\n")
        (etc / "nsswitch.conf").write_text((self.directory / "nsswitch.conf").read_text())
        for upper, point in ((UNPACKED / "usr", "/usr"), (etc, "/etc")):
            self.run("mount", "-t", "overlay", "-o", f"lowerdir={upper}:{point}", "overlay", point)
        self.run("mount", "-t", "tmpfs", "tmpfs", "/run")
        self.run("cp", "-a", UNPACKED / "var/lib/gridengine", self.root)
        common = self.root / "default/common"
        for folder in (common, *(self.directory / name for name in ("db", "qmaster", "execd"))):
            folder.mkdir(parents=True)
        (common / "act_qmaster").write_text("login\n")
        bootstrap = changed(
            self._sample("default-bootstrap"),
            admin_user="none",
            spooling_params=self.directory / "db",
            qmaster_spool_dir=self.directory / "qmaster",
        )
        (common / "bootstrap").write_text(bootstrap)

    def _sample(self, name):
        return (UNPACKED / "usr/share/gridengine" / name).read_text()

    def _file(self, text):
        path = self.directory / "configuration"
        path.write_text(text)
        return path

    def _serve(self, host, program):
        with open(self.directory / f"{program}-{host.name}.log", "wb") as log:
            words = [*host.enter, "env", "-i", *self.variables, "SGE_ND=1", program]
            self._servers.append(
                subprocess.Popen(
                    words, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            )

    def _start_master(self):
        configuration = changed(
            self._sample("default-configuration"),
            execd_spool_dir=self.directory / "execd",
            mailer="/bin/true",
            login_shells="none",
            min_uid=0,
            min_gid=0,
            load_report_time="00:00:02",
        )
        tools, samples = "/usr/lib/gridengine", "/usr/share/gridengine/util/resources"
        self.ask(f"{tools}/spoolinit", "berkeleydb", "libspoolb", self.directory / "db", "init")
        for kind, source in [
            ("configuration", self._file(configuration)),
            ("complexes", f"{samples}/centry"),
            ("usersets", f"{samples}/usersets"),
            ("managers", "root"),
        ]:
            self.ask(f"{tools}/spooldefaults", kind, source)
        self._serve(self.login, "sge_qmaster")
        wait_until(lambda: self.try_to("qconf", "-sm").returncode == 0, "the master")

    def _start_nodes(self):
        self.ask("qconf", "-ah", ",".join(NODES))
        self.ask("qconf", "-as", "login")
        for node in self.nodes:
            self._serve(node, "sge_execd")
        schedule = changed(
            self._sample("util/install_modules/inst_schedd_high.conf"), schedule_interval="0:0:1"
        )
        self.ask("qconf", "-Msconf", self._file(schedule))
        for name, settings in ENVIRONMENTS.items():
            sample = self._sample("util/resources/pe/mpi")
            text = changed(sample, pe_name=name, allocation_rule=1, **settings)
            self.ask("qconf", "-Ap", self._file(text))
        queue = changed(
            self.ask("qconf", "-sq"),
            qname="all.q",
            hostlist=" ".join(NODES),
            pe_list=" ".join(ENVIRONMENTS),
            slots=4,
            load_thresholds="NONE",
            shell="/bin/sh",
            notify="00:10:00",
        )
        self.ask("qconf", "-Aq", self._file(queue))
        usable = ["qselect", "-qs", "u"]
        wait_until(lambda: not self.try_to(*usable).stdout.strip(), "the nodes")

    def words(self, *command):
        return [*self.login.enter, "env", *self.variables, *map(str, command)]

    def try_to(self, *command):
        return subprocess.run(self.words(*command), capture_output=True, text=True)

    def ask(self, *command):
        done = self.try_to(*command)
        assert done.returncode == 0, done
        return done.stdout

    def programs(self):
        """The names of the processes on all hosts."""
        return self.output("sh", "-c", "cat /proc/[0-9]*/comm 2>/dev/null; true").split()

    def close(self):
        super().close()
        for server in self._servers:
            server.wait()


class GridJob:
    """A script that qsub has submitted. It has the variables that the test's ddprun would have."""

    def __init__(self, ddprun, grid, options, body):
        self.grid = grid
        script = ddprun.script(f"job{len(ddprun.nodes)}.sh", f"{body}\n")
        self.file = script.with_suffix(".out")
        self.file.touch()
        flags = ["-terse", "-V", "-cwd", "-j", "y", "-o", self.file, *options.split()]
        submit = ddprun.spawn(grid.words("qsub", *flags, script))
        assert submit.wait() == 0, submit
        self.id = submit.stdout.strip().partition(".")[0]

    @property
    def output(self):
        return self.file.read_text()

    def __repr__(self):
        return self.output

    def wait_for(self, pattern, count=1):
        wait_until(lambda: len(re.findall(pattern, self.output, re.M)) >= count, self)
        return re.findall(pattern, self.output, re.M)
