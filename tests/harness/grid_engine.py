"""Three nodes with a real Grid Engine, whose master is on a fourth host. It needs root.

The packages that scripts/test unpacked are laid over /usr where only these hosts see them.
"""

import re

from harness.paths import ROOT
from harness.processes import wait_until
from harness.schedulers import NODES, Scheduler

UNPACKED = ROOT / "build" / "grid-engine"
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


class GridEngine(Scheduler):
    helpers = frozenset({"qrsh", "qrsh_starter", "sge_shepherd"})

    def start(self):
        self.root = self.directory / "root"
        self.variables = [f"SGE_ROOT={self.root}", "SGE_CELL=default", "PATH=/usr/bin:/usr/sbin"]
        self.variables += ["SGE_QMASTER_PORT=6444", "SGE_EXECD_PORT=6445"]
        self._lay_out_files()
        self.add_hosts()
        self._start_master()
        self._start_nodes()

    def submit(self, nodes, output, options):
        slots = [] if "-pe" in options else ["-pe", "nodes", nodes]
        return ["qsub", "-terse", "-V", "-j", "y", "-o", output, *slots, *options]

    def cancel(self, job=None):
        self.try_to("qdel", *([job] if job else ["-u", "root"]))

    def _lay_out_files(self):
        self.lay_over(UNPACKED / "usr", "/usr")
        self.lay_over_etc()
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
        self.serve(self.login, "SGE_ND=1", "sge_qmaster")
        wait_until(lambda: self.try_to("qconf", "-sm").returncode == 0, "the master")

    def _start_nodes(self):
        self.ask("qconf", "-ah", ",".join(NODES))
        self.ask("qconf", "-as", "login")
        # Jobs' folders are named by their numbers, which other nodes and clusters use too.
        temporary = self.directory / "tmp"
        temporary.mkdir()
        for node in self.nodes:
            node.run("mount", "-t", "tmpfs", "tmpfs", temporary)
            self.serve(node, "SGE_ND=1", "sge_execd")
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
            tmpdir=temporary,
            load_thresholds="NONE",
            shell="/bin/sh",
            notify="00:10:00",
        )
        self.ask("qconf", "-Aq", self._file(queue))
        usable = ["qselect", "-qs", "u"]
        wait_until(lambda: not self.try_to(*usable).stdout.strip(), "the nodes")
