"""A launch over ssh to 200 test hosts, beside their bare logins; and what --sync adds to one."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.launching import compare, running
from harness.cluster import Cluster
from harness.paths import DDPRUN, ROOT

HOSTS = 200


def main():
    if os.geteuid() != 0:
        sys.exit("the test hosts' sshd needs root")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Cluster(Path(folder), has_cgroups=False, nodes=HOSTS)) as cluster,
        contextlib.chdir(folder),
    ):
        enter = [*cluster.login.enter, "env", "-i", "PATH=/usr/bin", f"HOME={folder}"]
        logins = f"seq {HOSTS} | xargs -P {HOSTS} -I N ssh -n nodeN true"
        works = {
            "bare logins": running(*enter, "sh", "-c", logins),
            "ddprun": running(*enter, DDPRUN, "--hosts", f"node[1-{HOSTS}]", "true"),
        }
        compare(f"{HOSTS} hosts", works, 5)
        subprocess.run(["git", "clone", "--quiet", ROOT, "project"], check=True)
        os.chdir("project")
        launch = [*enter, DDPRUN, "--hosts", "node[1-4]"]
        running(*launch, "--sync", "true")()
        works = {"plain": running(*launch, "true"), "--sync": running(*launch, "--sync", "true")}
        compare("4 hosts, from this repository, with nothing changed", works, 9)


if __name__ == "__main__":
    main()
