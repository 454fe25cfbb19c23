"""The records and logs that a daemon keeps of its jobs."""

import itertools
import os
import re
import shutil
import time
from pathlib import Path

import pytest

from harness.paths import DDPRUN, ROOT
from harness.processes import wait_until
from harness.servers import TICKER


def test_a_log_is_capped_and_says_what_it_lost(ddprun, lab):
    (daemon,) = lab.add_daemons("")
    flood = "yes $(seq -s, 200) | head -c 80000000; echo"
    job = lab.submit("sh", "-c", f"echo the start; {flood}; echo the end")
    lab.wait_for_end(job)
    assert 56 << 20 < sum(file.stat().st_size for file in daemon.jobs.glob("*/log.*")) < 65 << 20
    logs = ddprun.command("logs", job)
    assert logs.raw["stdout"].startswith(b"the start\n")
    assert logs.raw["stdout"].endswith(b"the end\n")
    assert "MiB of output is no longer in the log" in logs.stderr
    assert (
        ddprun.spawn(
            ["bash", "-o", "pipefail", "-c", '"$0" logs $1 | head -n 1', DDPRUN, job]
        ).wait()
        == 0
    )
    assert ddprun.spawn(["sh", "-c", '"$0" logs $1 > /dev/full', DDPRUN, job]).wait() == 125


@pytest.mark.parametrize(
    "text", ["", "{", '{"version": 2, "job": {}}', "[" * 100000, '{"version": 1, "job": {}}']
)
def test_a_damaged_record_is_reported_and_skipped(ddprun, lab, text):
    (daemon,) = lab.add_daemons("")
    good, bad = (lab.submit("true") for _ in range(2))
    lab.wait_for_end(bad)
    (daemon.jobs / bad / "job.json").write_text(text)
    daemon.stop()
    daemon.start()
    daemon.node.wait_for(f"skipped the record .*{bad}")
    listing = ddprun.command("ps")
    assert good in listing.stdout and bad not in listing.stdout
    assert f"skipped the record {daemon.jobs / bad}" in listing.stderr


def test_a_damaged_log_gives_what_it_can(ddprun, lab):
    (daemon,) = lab.add_daemons("")
    job = lab.submit("echo", "kept")
    lab.wait_for_end(job)
    with open(daemon.jobs / job / "log.0", "ab") as log:
        log.write(b"junk" * 10)
    logs = ddprun.command("logs", job)
    assert logs.stdout == "kept\n" and "log.0 is damaged" in logs.stderr


def test_a_state_directory_of_format_1_opens(ddprun, lab):
    (daemon,) = lab.add_daemons("")
    shutil.copytree(
        ROOT / "tests/stored/format-1", daemon.jobs / "stored", copy_function=shutil.copy
    )
    os.utime(daemon.jobs / "stored")
    report = lab.status("stored")
    assert (report["exit_code"], report["cause"]["summary"]) == (3, "exited with code 3: bad shard")
    logs = ddprun.command("logs", "stored")
    assert logs.stdout == "step 1\n" and "bad shard\n" in logs.stderr


def test_old_jobs_are_removed_but_never_a_running_one(ddprun, lab):
    (daemon,) = lab.add_daemons("")
    running, ended, recent = lab.submit(*TICKER), lab.submit("true"), lab.submit("true")
    lab.wait_for_end(ended)
    for job in (running, ended):
        os.utime(daemon.jobs / job, (0, time.time() - 31 * 86400))
    latest = lab.submit("true")
    assert {each.name for each in daemon.jobs.glob("[!.]*")} == {running, recent, latest}
    ddprun.go()


@pytest.mark.slow
def test_200_jobs_leave_descriptors_and_memory_flat(ddprun, lab):
    (daemon,) = lab.add_daemons("")
    process = Path(f"/proc/{daemon.node.pid}")

    descriptors = len(list((process / "fd").iterdir()))

    def memory_after(jobs):
        for _ in range(jobs):
            lab.submit("true")
        wait_until(
            lambda: len(list((process / "fd").iterdir())) == descriptors, "descriptors to close"
        )
        return int(re.search(r"RssAnon:\s+(\d+)", (process / "status").read_text())[1])

    # By then it keeps as many jobs as it ever will.
    kilobytes = [memory_after(jobs) for jobs in (105, 24, 24, 24, 24)]
    # A leak shows in every stretch. The first time that one more thread happens to be at work, its
    # malloc arena adds 110 KB, once.
    growth = sorted(after - before for before, after in itertools.pairwise(kilobytes))
    assert growth[0] <= 16 and growth[1] <= 48, kilobytes
    assert len(list(daemon.jobs.glob("[!.]*"))) <= 105
