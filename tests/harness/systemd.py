"""A real systemd on a test host, with ddprun installed and no units but its own. It needs root."""

import contextlib
import shutil
import subprocess
import uuid
from pathlib import Path

from harness import cgroups
from harness.paths import UNPACKED
from harness.processes import children_of, wait_until

BARE = "[Unit]\nDefaultDependencies=no\n"
FILES = {
    "passwd": "root:x:0:0::/:/bin/sh\n",
    "group": "root:x:0:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "systemd/journald.conf": "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n",
    "units/sysinit.target": BARE,
    "units/basic.target": BARE,
    "units/shutdown.target": BARE,
    "units/network-online.target": BARE,
    "units/systemd-journald.socket": f"{BARE}[Socket]\nSocketMode=0666\nPassCredentials=yes\n"
    "ListenStream=/run/systemd/journal/stdout\nListenDatagram=/run/systemd/journal/socket\n",
    "units/systemd-journald.service": f"{BARE}Requires=systemd-journald.socket\n"
    "After=systemd-journald.socket\n[Service]\nType=notify\nStandardOutput=null\n"
    "ExecStart=/usr/lib/systemd/systemd-journald\n",
}


class Systemd:
    def __init__(self, host, prefix, directory):
        own = directory / host.name
        self.etc = own / "etc"
        (own / "root").mkdir(parents=True)
        for name, text in (FILES | {"machine-id": uuid.uuid4().hex + "\n"}).items():
            self.write(name, text)
        shutil.copy(host.hosts_file, self.etc / "hosts")
        shutil.copytree("/etc/alternatives", self.etc / "alternatives", symlinks=True)
        for file in ("/etc/os-release", "/etc/ld.so.cache"):
            shutil.copy(file, self.etc)
        shutil.copytree(prefix / "lib/systemd/system", self.etc / "units", dirs_exist_ok=True)

        self._cleanup = contextlib.ExitStack()
        self._cgroup = self._cleanup.enter_context(cgroups.child_of(cgroups.own_cgroup("")))
        namespaces = ["unshare", "--pid", "--fork", "--kill-child", "--mount", "--ipc", "--cgroup"]
        boot = [
            "bash",
            Path(__file__).with_name("boot_systemd.sh"),
            own,
            f"{prefix}:{UNPACKED}",
            directory,
        ]
        command = [*cgroups.entering(self._cgroup), *host.enter, *namespaces, *boot]
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until((self._cgroup / "init.scope").exists, "systemd to start")
        pid = self._process.pid
        while Path(f"/proc/{pid}/comm").read_text() != "systemd\n":
            (pid,) = children_of(pid)
        self.enter = [
            "nsenter",
            "--all",
            f"--target={pid}",
            "env",
            "-i",
            f"--chdir={directory}",
            "PATH=/usr/bin",
        ]
        wait_until(lambda: self.show("systemd-journald", "ActiveState") == "active", "the journal")

    def write(self, name, text):
        (self.etc / name).parent.mkdir(parents=True, exist_ok=True)
        (self.etc / name).write_text(text)

    def run(self, *command, check=True):
        done = subprocess.run([*self.enter, *map(str, command)], capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stdout + done.stderr + self.journal()
        return done.stdout.strip()

    def show(self, unit, name):
        return self.run("systemctl", "show", "--value", f"--property={name}", unit, check=False)

    def journal(self, *options):
        return self.run("journalctl", "--output=cat", *options, check=False)

    def close(self):
        (self._cgroup / "cgroup.kill").write_text("1")
        self._process.wait()
        wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text(), "its end")
        for directory in sorted(self._cgroup.rglob("*/"), reverse=True):
            directory.rmdir()
        self._cleanup.close()
