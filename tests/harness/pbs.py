"""Three nodes with the real OpenPBS whose pbsdsh is on PATH. Its server is on a fourth host.

PBS overlooks root's processes, so the jobs are alice's, who must be able to read the checkout.
"""

import shutil
from pathlib import Path

from harness.cluster import ALICE
from harness.processes import wait_until
from harness.schedulers import NODES, Scheduler

PBSDSH = shutil.which("pbsdsh")
HOME = "/var/spool/pbs"


class Pbs(Scheduler):
    helpers = frozenset({"pbsdsh", "pbs_demux"})

    def start(self):
        root = Path(PBSDSH).resolve().parents[1]
        self.variables = [f"PATH={root}/bin:{root}/sbin:/usr/bin:/usr/sbin"]
        self.lay_over_etc(
            passwd=f"postgres:x:900:900::/run:/bin/sh\nalice:x:{ALICE}:100::/run/alice:/bin/bash\n",
            **{"pbs.conf": f"PBS_EXEC={root}\nPBS_HOME={HOME}\nPBS_SERVER=login\n"},
        )
        self.run("install", "-d", "-o", 900, "/run/postgresql")
        self.run("install", "-d", "-o", ALICE, "/run/alice")
        self.add_hosts()
        for host in self.hosts:
            host.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", Path(HOME).parent)
            make_home = [root / "libexec/pbs_postinstall", "server", "", root, HOME, "", "sameconf"]
            host.output(*map(str, make_home))
        self.ask("pbs_comm")
        self.ask("PBS_START_SERVER=1", "PBS_START_MOM=0", root / "libexec/pbs_habitat")
        self.ask("pbs_sched")
        self.ask("pbs_server")
        wait_until(lambda: self.try_to("qstat").returncode == 0, "the server")
        self.ask("qmgr", "-c", "set server flatuid = true")
        for node in self.nodes:
            config = f"$usecp *:/ /\n$tmpdir {HOME}/spool\n"
            node.run("dd", f"of={HOME}/mom_priv/config", "status=none", text=config)
            self.serve(node, "pbs_mom", "-N")
            self.ask("qmgr", "-c", f"create node {node.name}")
        wait_until(lambda: self.ask("pbsnodes", "-a").count("= free") == len(NODES), "the nodes")

    def submit(self, nodes, output, options):
        chunks = ["-l", f"select={nodes}", "-l", "place=scatter"]
        for path in (output, output.parent):
            shutil.chown(path, ALICE)
        become = ["setpriv", f"--reuid={ALICE}", "--regid=100", "--clear-groups"]
        at_once = ["-j", "oe", "-k", "oed", "-o", output]
        return [*become, "env", "-uTMPDIR", "qsub", "-V", "-mn", *at_once, *chunks, *options]

    def cancel(self, job=None):
        self.try_to("qdel", *([job] if job else self.ask("qselect").split()))
