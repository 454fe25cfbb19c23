"""Hosts that have neither ddprun nor the code: self-installation, --sync and --detach."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness.hosts import hidden
from harness.paths import DDPRUN, ROOT
from harness.processes import wait_until

HOSTS = ["--hosts", "node1,node2"]
STORED = ROOT / "tests/stored/sync-1"


@pytest.fixture
def home(cluster):
    """The home that all hosts share, with nothing of ddprun's in it."""

    def clear():
        for folder in (".cache", ".local"):
            shutil.rmtree(cluster.directory / folder, ignore_errors=True)

    clear()
    yield cluster.directory
    clear()


@pytest.fixture
def project(ddprun, cluster, home, tmp_path):
    """A folder that only the login host has, as it alone has ddprun."""
    folder = tmp_path / "my project"
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        for node in cluster.nodes[:2]:
            stack.enter_context(hidden(node, folder))
            stack.enter_context(hidden(node, DDPRUN.parent))
        yield folder


@pytest.fixture
def laptop(ddprun, cluster, project):
    def run(*words, exit_code=0, waits=True):
        node = ddprun.spawn([*cluster.login.enter, DDPRUN, *words], cwd=project)
        assert not waits or node.wait() == exit_code, node
        return node

    return run


def folder_of(node):
    return Path(re.search("the job runs in (.*), and what it writes", node.stderr)[1])


def test_a_host_gets_ddprun_once_even_when_launches_race(laptop, home):
    launches = [laptop(*HOSTS, "--label", "never", "hostname", waits=False) for _ in range(2)]
    for launch in launches:
        assert launch.wait() == 0 and sorted(launch.stdout.split()) == ["node1", "node2"], launch
    assert sum(launch.stderr.count("sending ddprun itself") for launch in launches) == 1
    (installed,) = [each for each in (home / ".cache/ddprun").iterdir() if each.is_dir()]
    assert (installed / "bin/ddprun").read_bytes() == DDPRUN.read_bytes()
    again = laptop(*HOSTS, "train", "--generated", "--hidden", 32, "--steps", 5)
    assert "sending" not in again.stderr and "2 ranks on CPU" in again.stdout


@pytest.mark.parametrize(
    ("tool", "script", "message"),
    [
        ("uname", "echo riscv64", r"it is riscv64, where this ddprun is for .*\n.*wheel"),
        ("head", '/usr/bin/head "$@" | tr a b', "the copy of ddprun has the wrong checksum"),
    ],
)
def test_a_copy_that_would_not_run_is_not_installed(
    laptop, ddprun, home, tmp_path, tool, script, message
):
    (tmp_path / "tools").mkdir()
    ddprun.script(f"tools/{tool}", f"#!/bin/sh\n{script}\n")
    (home / ".bashrc").write_text(f"PATH={tmp_path}/tools:$PATH\n")
    try:
        assert re.search(message, laptop("--hosts", "node1", "true", exit_code=125).verdict)
    finally:
        (home / ".bashrc").unlink()
    assert list(home.glob(".cache/ddprun/*/")) == []


def test_a_detached_job_outlives_its_shell_and_gives_its_verdict_to_attach(
    laptop, ddprun, cluster, project, tmp_path
):
    (project / "job.py").write_text(
        "import os, time\nprint('first words', flush=True)\n"
        f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.02)\n"
        "time.sleep(600) if os.environ['RANK'] == '0' else 1 / 0\n"
    )
    launch = "ddprun --hosts node1,node2 --sync --detach job.py; kill -HUP 0; kill -KILL $$"
    shell = ddprun.spawn([*cluster.login.enter, "setsid", "-w", "sh", "-c", launch], cwd=project)
    assert shell.wait() != 0
    job = shell.stdout.strip()
    assert re.search(rf"^{job} +running .* node1,node2 ", laptop("ps").stdout, re.M)
    assert "attempt 0 began on node1, node2" in laptop("status", "last").stdout
    attach = laptop("attach", "last", waits=False)
    attach.wait_for("first words", 2)
    ddprun.go()
    assert attach.wait() == 1
    assert "rank 1 on node2" in attach.verdict and "ZeroDivisionError" in attach.verdict
    assert laptop("logs", job, "--rank", 0).stdout.count("first words") == 1
    assert json.loads(laptop("status", job, "--json").stdout)["cause"]["rank"] == 1
    laptop("attach", job, exit_code=1)


@pytest.mark.parametrize("detach", [["--detach"], []])
def test_stop_finds_an_ssh_job(laptop, detach):
    launch = laptop(*HOSTS, "--sync", *detach, "sh", "-c", "echo up; exec sleep 600", waits=False)
    assert launch.wait() == 0 if detach else launch.wait_for("up$", 2)
    laptop("stop", "last")
    assert launch.wait() == (0 if detach else 128 + signal.SIGTERM)
    assert json.loads(laptop("status", "last", "--json").stdout)["outcome"] == "stopped"


def test_sync_sends_what_changed_and_keeps_what_jobs_wrote(laptop, project):
    subprocess.run(["git", "init", "--quiet", project], check=True)
    odd = "-a 'b' $(c)\né"
    files = {".gitignore": "secret\n", "secret": "x", odd: "odd", "code": "one", "old": "old"}
    for name, text in files.items():
        (project / name).write_text(text)
    save = "cat code; echo; [ $RANK = 1 ] || { mkdir -p out; ls out; touch out/$(cat code); }"
    first = laptop(*HOSTS, "--sync", "sh", "-c", save)
    assert {each.name for each in folder_of(first).iterdir()} == {*files, "out"} - {"secret"}
    (project / "code").write_text("two")
    (project / "old").unlink()
    second = laptop(*HOSTS, "--sync", "sh", "-c", save)
    assert "sending 1 file " in second.stderr
    assert sorted(second.stdout.splitlines()) == ["[0] one", "[0] two", "[1] two"]
    assert not (folder_of(second) / "old").exists()
    assert (folder_of(first) / "code").read_text() == "one"
    assert [each.name for each in (folder_of(first) / "out").iterdir()] == ["one"]
    assert "sending" not in laptop(*HOSTS, "--sync", "true").stderr
    assert not (project / "out").exists()


def test_a_restart_runs_the_code_that_was_launched(laptop, ddprun, project, tmp_path):
    (project / "job.sh").write_text(
        f"echo launched; until [ -e {tmp_path}/go ]; do sleep 0.02; done\n"
        "[ $TORCHELASTIC_RESTART_COUNT = 1 ]\n"
    )
    job = laptop("--hosts", "node1", "--sync", "--max-restarts", 1, "sh", "job.sh", waits=False)
    job.wait_for("^launched")
    (project / "job.sh").write_text("echo edited\n")
    assert laptop("--hosts", "node1", "--sync", "sh", "job.sh").stdout == "edited\n"
    ddprun.go()
    assert (job.wait(), job.stdout) == (0, "launched\n" * 2)


def test_a_stored_folder_is_inherited_from(ddprun, tmp_path):
    """The list's format is that of tests/stored/sync-1."""
    work = tmp_path / "work"
    work.mkdir()
    options = {"cwd": work, "env": {"XDG_DATA_HOME": tmp_path / "data"}}
    first = folder_of(ddprun.run("--hosts", "localhost", "--sync", "true", **options))
    shutil.copytree(STORED, first.parent, dirs_exist_ok=True)
    os.utime(first.parent / "2-0badcafe/train.py", ns=(0, 1_700_000_000_000_000_000))
    assert ddprun.run("--hosts", "localhost", "--sync", "ls", **options).stdout == "model.pt\n"


def test_sync_refuses_a_data_set_by_name(ddprun, tmp_path):
    (tmp_path / "data").mkdir()
    with open(tmp_path / "data/images.tar", "wb") as file:
        file.truncate(3 << 30)
    words = ["--hosts", "localhost", "--sync", "true"]
    assert re.search(
        r"data/images.tar \(3.* GiB\).*gitignore", ddprun.command(*words, exit_code=2).stderr
    )
    assert "give --hosts" in ddprun.command("--sync", "true", exit_code=2).stderr


def test_detach_alone_leaves_a_job_on_this_machine(ddprun, alone):
    job = ddprun.command("--detach", "sh", "-c", "echo words; exit 5").stdout.strip()
    assert ddprun.command("attach", job, exit_code=5).stdout == "words\n"
    wait_until(lambda: not ddprun.survivors(), "the agent to exit")


@pytest.fixture
def synced(ddprun, tmp_path):
    """Runs a shell command with --sync on this machine, from `synced.work`."""

    def run(command, waits=True):
        options = {"cwd": run.work, "env": {"XDG_DATA_HOME": tmp_path / "data"}}
        launch = ddprun.run if waits else ddprun.start
        return launch("--hosts", "localhost", "--sync", "sh", "-c", command, **options)

    run.work = tmp_path / "work"
    run.work.mkdir()
    return run


def test_a_later_job_does_not_overwrite_an_earlier_ones_files(synced):
    (synced.work / "config").write_text("launched\n")
    first = synced("echo first >model.pt; echo tuned >config; truncate -s 300M large")
    (synced.work / "config").chmod(0o664)
    second = synced("cat model.pt config; stat -c %s large; echo second >model.pt")
    assert second.stdout.split() == ["first", "tuned", str(300 << 20)]
    assert "their version of config" in second.stderr
    assert (folder_of(first) / "model.pt").read_text() == "first\n"
    is_link = (folder_of(first) / "large").stat().st_nlink > 1
    assert ("in place: large" in second.stderr) == is_link


def test_a_folder_may_become_a_link_and_what_that_leads_to_is_left_alone(synced, tmp_path):
    (synced.work / "data/cats").mkdir(parents=True)
    (synced.work / "data/cats/labels").write_text("mine\n")
    synced("true")
    (synced.work / "data").rename(tmp_path / "store")
    (synced.work / "data").symlink_to(tmp_path / "store")
    for _ in range(2):
        assert synced("cat data/cats/labels").stdout == "mine\n"
    assert (tmp_path / "store/cats/labels").exists()


def test_a_long_jobs_checkpoint_is_found_after_many_other_launches(synced, ddprun, tmp_path):
    job = synced(f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo >last", False)
    job.wait_for("^up")
    for _ in range(10):
        synced("true")
        for path in tmp_path.glob("data/ddprun/sync/*/.ddprun/*-*.list"):
            os.utime(path, (1e9, 1e9))
    ddprun.go()
    assert job.wait() == 0
    assert [synced("ls").stdout for _ in range(2)] == ["last\n"] * 2
    assert len(list(tmp_path.glob("data/ddprun/sync/*/.ddprun/*.ended"))) == 11


def test_what_git_ignores_stays_here_also_from_an_ignored_folder(synced, ddprun, tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text(".env\nwork/\n")
    for name in (".env", "train.py"):
        (synced.work / name).touch()
    assert synced("ls -A").stdout == ""
    words = ["--hosts", "localhost", "--sync", "train.py"]
    assert "git ignores it" in ddprun.command(*words, cwd=synced.work, exit_code=2).stderr


def test_check_needs_no_directory_on_the_hosts(laptop):
    assert len(json.loads(laptop("check", *HOSTS, "--json").stdout)["nodes"]) == 2
