"""Snapshots of training state as the agents keep them: in memory, on other nodes and on disk."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import socket
from pathlib import Path

import pytest

from harness import cgroups
from harness.paths import OLDEST_PYTHON, PYTHON, ROOT, WORKERS
from harness.processes import PATIENCE, Job, free_port, wait_until

TALLY = WORKERS / "tally.py"
SAVING = ["--checkpoint-dir", "saved"]


def began(node, attempt, count=1):
    """The pid of each rank there, and the one step at which they began."""
    found = node.wait_for(rf"attempt {attempt}: rank (\d+) pid (\d+) began (\d+)$", count)
    (step,) = {int(step) for _, _, step in found}
    return {int(rank): int(pid) for rank, pid, _ in found}, step


def safe(node, attempt, count=1):
    return max(map(int, node.wait_for(rf"attempt {attempt}: rank \d+ safe (\d+)$", count)))


def last_steps(*nodes):
    steps = re.findall(r"^rank (\d+) step (\d+)$", "".join(each.stdout for each in nodes), re.M)
    return set(map(int, dict(steps).values()))


def stop(job, attempt=0):
    """Returns the step that was saved."""
    for node in job.nodes:
        safe(node, attempt)
    # SIGTERM would only drain a node of an elastic job.
    job[0].signal(signal.SIGHUP if attempt else signal.SIGTERM)
    job.agreed(129 if attempt else 143)
    (step,) = last_steps(*job.nodes)
    return step


def saved_run(ddprun, *arguments):
    return stop(Job([ddprun.start(*SAVING, *arguments)]))


def finish(ddprun, *nodes):
    ddprun.go()
    Job(list(nodes)).agreed(0)


def test_a_restart_resumes_from_memory(ddprun):
    job = ddprun.job("--max-restarts", 3, TALLY)
    for attempt in range(2):
        known = safe(job[attempt], attempt)
        os.kill(began(job[attempt], attempt, 2)[0][2 * attempt], signal.SIGKILL)
        steps = {began(node, attempt + 1, 2)[1] for node in job.nodes}
        assert len(steps) == 1 and min(steps) >= known
        job[1].wait_for(f"resuming at step {min(steps)}, from memory")
    finish(ddprun, *job.nodes)


@pytest.mark.parametrize("is_keyed", [False, True])
def test_a_spare_takes_over_from_the_lost_nodes_copy(ddprun, network, is_keyed):
    hosts = network.add("gpu1", "gpu2", "gpu3")
    flags = ["--nnodes", 2, "--nproc-per-node", 2, "--max-restarts", 1, "--rdzv-backend", "c10d"]
    flags += ["--rdzv-endpoint", f"{hosts[0].address}:29500"]
    if is_keyed:
        ddprun.command("keygen", "key")
        flags += ["--key-file", "key"]
    (ddprun.directory / "grow").touch()

    def start(host):
        return ddprun.start(*flags, TALLY, "--bytes", 700_000, prefix=host.enter)

    first, second = start(hosts[0]), start(hosts[1])
    known = safe(second, 0)
    spare = start(hosts[2])
    spare.wait_for("spare")
    second.signal(signal.SIGKILL)
    second.wait()
    assert began(spare, 1, 2)[1] == began(first, 1, 2)[1] >= known
    spare.wait_for("from a copy on another node")
    finish(ddprun, first, spare)


def test_a_stop_saves_a_step_that_no_rank_has_passed(ddprun):
    step = stop(ddprun.job(*SAVING, TALLY))
    again = ddprun.job(*SAVING, TALLY, nodes=4, workers=1)
    assert {began(node, 0)[1] for node in again.nodes} == {step}
    again[0].wait_for(f"resuming at step {step}, from saved")
    finish(ddprun, *again.nodes)


AFTER_THE_LOOP = """import os, sys, time, ddprun
state = ddprun.State()
print("began", state.step, flush=True)
extra = int(os.environ["RANK"]) if "unequal" in sys.argv else 0
for step in range(state.step, 50 + extra):
    if step == 40 and "slow" in sys.argv:
        print("waiting", flush=True)
        while state._tracking._snapshots._page[3] <= 0:
            time.sleep(0.01)
        time.sleep(1.5)
    state.commit()
if "finish" in sys.argv:
    state.finish()
if "wait" in sys.argv:
    print("waiting", flush=True)
    time.sleep(600)
"""


def after_the_loop(ddprun, *words, nodes=2, workers=1):
    script = ddprun.script("a.py", AFTER_THE_LOOP)
    flags = [*SAVING, "--shutdown-timeout", 1200]
    return ddprun.job(*flags, script, *words, nodes=nodes, workers=workers)


@pytest.mark.parametrize(("words", "saved"), [("wait", None), ("finish wait", 50), ("slow", 41)])
def test_a_stop_waits_for_a_slow_step_but_not_after_the_loop(ddprun, words, saved):
    job = after_the_loop(ddprun, *words.split())
    for node in job.nodes:
        node.wait_for("waiting")
    job[0].signal(signal.SIGTERM)
    job.agreed(143)
    assert "did not save a last step" not in job[0].stderr
    assert not saved or f"the snapshot of step {saved} is in saved\n" in job[0].stderr


def test_finish_leaves_the_last_step_on_disk(ddprun):
    for first in (0, 50):
        job = after_the_loop(ddprun, "finish", workers=2)
        job.agreed(0)
        for node in job.nodes:
            assert re.findall(r"began (\d+)", node.stdout) == [str(first)] * 2
            assert "warning" not in node.stderr
        assert (ddprun.directory / "saved/latest").resolve().name.startswith("step-50-1-")
    late = "import ddprun\nstate = ddprun.State()\nstate.finish()\nstate.commit()"
    node = ddprun.run(ddprun.script("late.py", late), exit_code=1)
    assert "came after state.finish()" in node.verdict


@pytest.mark.parametrize(("words", "nodes"), [("unequal", 1), ("unequal finish wait", 2)])
def test_ranks_that_end_at_different_commits_are_named(ddprun, words, nodes):
    job = after_the_loop(ddprun, *words.split(), nodes=nodes, workers=2 // nodes)
    (found,) = job[0].wait_for("ranks commit unequally: (.*)")
    assert sorted(re.findall(r"rank (\d)\D+(\d+)", found)) == [("0", "50"), ("1", "51")]
    if "wait" in words:
        job[0].signal(signal.SIGTERM)
    job.agreed(143 if "wait" in words else 0)
    assert "finish" not in words or not list(ddprun.directory.glob("saved/step-51-*"))


def test_two_snapshots_are_kept_and_nothing_else_is_touched(ddprun):
    (own := ddprun.directory / "saved/step-1-notes").mkdir(parents=True)
    steps = [saved_run(ddprun, TALLY) for _ in range(3)]
    assert own.exists() and len(list(own.parent.glob("step-*-*-*"))) == 2
    assert (own.parent / "latest").resolve().name.startswith(f"step-{steps[-1]}-3-")


def test_a_failed_job_leaves_its_snapshot_with_the_lost_nodes_part(ddprun):
    job = ddprun.job(*SAVING, TALLY, workers=1)
    known = safe(job[0], 0, 2)
    job[1].signal(signal.SIGKILL)
    assert [node.wait() for node in job.nodes] == [125, -9]
    again = ddprun.start(*SAVING, "--nproc-per-node", 2, TALLY)
    assert began(again, 0, 2)[1] >= known
    finish(ddprun, again)


@pytest.mark.full
def test_a_node_that_was_cut_off_cannot_outrank_the_jobs_snapshots(ddprun, network):
    hosts = network.add("gpu1", "gpu2", "gpu3")
    flags = ["--nnodes", "2:3", "--rdzv-backend", "c10d", "--node-timeout", 2, *SAVING]
    flags += ["--rdzv-endpoint", f"{hosts[0].address}:29500"]
    nodes = [ddprun.start(*flags, TALLY, prefix=host.enter) for host in hosts]
    safe(nodes[2], 0)
    os.kill(nodes[2].pid, signal.SIGSTOP)
    hosts[2].filter_input("drop")
    step = stop(Job(nodes[:2]), attempt=1)
    # It now writes what it has, after the job has ended.
    os.kill(nodes[2].pid, signal.SIGCONT)
    nodes[2].signal(signal.SIGINT)
    nodes[2].wait()
    assert "the snapshot of step" in nodes[2].stderr
    assert (ddprun.directory / "saved/latest").resolve().name.startswith(f"step-{step}-2-")
    again = ddprun.start(*SAVING, "--nproc-per-node", 2, TALLY)
    assert began(again, 0, 2)[1] == step
    finish(ddprun, again)


def test_a_drained_node_costs_no_step(ddprun):
    flags = ["--nnodes", "1:2", "--rdzv-backend", "c10d"]
    flags += ["--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    first = ddprun.start(*flags, TALLY)
    first.wait_for("nodes joined")
    second = ddprun.start(*flags, TALLY)
    safe(first, 0)
    first.signal(signal.SIGTERM)
    assert first.wait() == 143
    assert {began(second, 1)[1]} == last_steps(first)
    finish(ddprun, second)


def on_own_disks(ddprun, *folders):
    common = ["--nnodes", len(folders), "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    return Job(
        [
            ddprun.start(*common, "--node-rank", rank, "--checkpoint-dir", folder, TALLY)
            for rank, folder in enumerate(folders)
        ]
    )


def test_disks_need_not_be_shared(ddprun):
    job = on_own_disks(ddprun, "a", "b", "c")
    wait_until(lambda: any(ddprun.directory.glob("a/*/sealed")), "a snapshot on every disk")
    step = stop(job)
    alone = ddprun.run("--checkpoint-dir", "a", "--nproc-per-node", 3, TALLY, exit_code=2)
    assert "no node has rank" in alone.verdict and "copy their folders together" in alone.verdict
    # Each node has also written the copies that it held.
    again = on_own_disks(ddprun, "b", "new", "a")
    assert {began(node, 0)[1] for node in again.nodes} == {step}
    finish(ddprun, *again.nodes)


@pytest.mark.parametrize("harm", ["flipped", "cut", "missing", "manifest"])
def test_a_damaged_snapshot_gives_way_to_an_earlier_one(ddprun, harm):
    earlier = saved_run(ddprun, TALLY)
    shutil.copytree(ddprun.directory / "saved", ddprun.directory / "kept", symlinks=True)
    saved_run(ddprun, TALLY)
    newest = (ddprun.directory / "saved/latest").resolve()
    for folder in newest.parent.glob("step-*"):
        if folder != newest:
            shutil.rmtree(folder)
    kept = (ddprun.directory / "kept/latest").resolve()
    shutil.copytree(kept, newest.parent / kept.name)
    part = max(newest.glob("*.distcp"), key=lambda each: each.stat().st_size)
    data = part.read_bytes()
    if harm == "missing":
        part.unlink()
    elif harm == "manifest":
        (newest / "rank-0.json").write_text("{")
    else:
        part.write_bytes(data[:-1] + (b"" if harm == "cut" else bytes([data[-1] ^ 1])))
    node = ddprun.start(*SAVING, TALLY)
    assert began(node, 0)[1] == earlier
    node.wait_for(f"warning: the snapshot of step .* cannot be used.*{newest.name}")
    finish(ddprun, node)


def test_with_only_damaged_snapshots_nothing_starts_or_is_removed(ddprun):
    saved_run(ddprun, TALLY)
    for part in ddprun.directory.glob("saved/step-*/*.distcp"):
        part.write_bytes(b"")
    before = sorted(ddprun.directory.glob("saved/step-*/*"))
    assert "it is damaged" in ddprun.run(*SAVING, TALLY, exit_code=2).verdict
    assert sorted(ddprun.directory.glob("saved/step-*/*")) == before


def test_other_state_is_refused_and_other_arguments_are_pointed_out(ddprun):
    step = saved_run(ddprun, TALLY)
    restarting = [*SAVING, "--max-restarts", 5]
    other = ddprun.run(*restarting, shutil.copy(TALLY, ddprun.directory / "b.py"), exit_code=2)
    assert "is of tally.py, not of b.py" in other.verdict and other.report["attempts"] == 1
    renamed = ddprun.run(*restarting, TALLY, "--name", "model", exit_code=2)
    assert "it holds tally, but State was given model" in renamed.verdict
    node = ddprun.start(*SAVING, TALLY, "--bytes", 5)
    assert began(node, 0)[1] == step
    node.wait_for(
        "the arguments have changed since the snapshot: they were '', and are '--bytes 5'"
    )
    finish(ddprun, node)


def test_two_jobs_cannot_share_a_folder(ddprun):
    first = ddprun.start(*SAVING, TALLY)
    began(first, 0)
    assert "another job is using saved" in ddprun.run(*SAVING, TALLY, exit_code=2).verdict
    finish(ddprun, first)


def test_a_folder_that_cannot_be_written_ends_the_job_at_once(ddprun):
    (ddprun.directory / "saved").touch()
    assert "cannot create saved" in ddprun.run(*SAVING, TALLY, exit_code=2).verdict
    empty = ddprun.command("--checkpoint-dir", "", "true", exit_code=2)
    assert "--checkpoint-dir is empty" in empty.stderr


def test_a_program_that_saves_nothing_is_told_so(ddprun):
    assert "nothing was saved in saved" in ddprun.run(*SAVING, "true").stderr
    text = "import os, ddprun\nstate = ddprun.State()\nos.environ['RANK'] == '0' and state.commit()"
    node = ddprun.run(*SAVING, "--nproc-per-node", 2, ddprun.script("a.py", text))
    assert "no step was committed by every rank" in node.stderr


def test_a_full_disk_leaves_the_last_snapshot_whole(ddprun, alone):
    (folder := ddprun.directory / "saved").mkdir()
    alone.run("mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", folder)
    words = ["--checkpoint-dir", folder, TALLY, "--bytes", 300_000]
    step = stop(Job([ddprun.start(*words)]))
    (ddprun.directory / "grow").touch()
    stop(Job([full := ddprun.start(*words)]))
    assert re.search("the last snapshot is not saved: cannot write .*No space left", full.stderr)
    node = ddprun.start(*words)
    assert began(node, 0)[1] == step
    finish(ddprun, node)


def test_too_little_memory_leaves_the_last_snapshot_whole(ddprun, need):
    parent = cgroups.own_cgroup("memory")
    need(parent, "needs root and cgroup v1, to limit memory")
    with cgroups.child_of(parent) as group:
        (group / "memory.limit_in_bytes").write_text(str(200 << 20))
        words = ["--max-restarts", 1, TALLY, "--bytes", 90 << 20]
        node = ddprun.start(*words, prefix=cgroups.entering(group))
        safe(node, 0)
        (ddprun.directory / "grow").touch()
        (kept,) = node.wait_for(r"gets no snapshot: it needs .* more memory.*step (\d+) stays")
        (ddprun.directory / "grow").unlink()
        os.kill(began(node, 0)[0][0], signal.SIGKILL)
        assert began(node, 1)[1] >= int(kept) > 0
        finish(ddprun, node)


def test_a_snapshot_that_leads_to_the_same_failure_gives_way(ddprun):
    node = ddprun.run("--max-restarts", 2, TALLY, "--poison", exit_code=1)
    assert 0 < began(node, 2)[1] < began(node, 1)[1]
    assert "a later snapshot led to the same failure again" in node.stderr


def listening_ports(pid):
    sockets = set()
    for each in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(os.readlink(each))
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for each in tables for line in each.read_text().splitlines()]
    return [
        int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    ]


def test_a_stranger_gets_nothing_from_a_nodes_port(ddprun):
    job = ddprun.job("--max-restarts", 1, TALLY, workers=1)
    safe(job[1], 0)
    ports = set()
    # Its ports for the server, the store, snapshots and MPI.
    wait_until(lambda: ports.update(listening_ports(job[0].pid)) or len(ports) >= 4, "its ports")
    messages = [("greeting", {"secret": "guess"}), ("offer", {"pieces": []})]
    texts = [json.dumps({"version": 1, "type": kind, "body": body}) for kind, body in messages]
    for port in ports:
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as stranger:
            stranger.sendall(
                b"".join(b"DDPR" + len(t).to_bytes(4, "big") + t.encode() for t in texts)
            )
            assert b"want" not in stranger.makefile("rb").read()
    finish(ddprun, *job.nodes)


def test_a_second_state_is_an_error(ddprun):
    script = ddprun.script("two.py", "import ddprun\na = ddprun.State()\nb = ddprun.State()\n")
    node = ddprun.run(*SAVING, script, exit_code=1)
    assert "rank 0 already has a State" in node.report["cause"]["summary"]


def test_without_the_launcher_a_state_only_counts(ddprun):
    script = """import ddprun
state = ddprun.State()
for epoch in range(state.epoch, 2):
    for batch in state.batches("abc"):
        state.commit()
        if batch == "b" and epoch == 0:
            break
print(state.step, state.epoch)
"""
    path = {"PYTHONPATH": ROOT / "agent/frameworks/python/public", "PYTHONDONTWRITEBYTECODE": 1}
    node = ddprun.spawn([PYTHON, "-c", script], env=path)
    assert (node.wait(), node.stdout) == (0, "5 2\n")


def test_a_snapshot_of_format_1_opens_even_in_the_oldest_python(ddprun):
    shutil.copytree(ROOT / "tests/stored/snapshot-1/tally", ddprun.directory / "saved")
    python = OLDEST_PYTHON if OLDEST_PYTHON.exists() else PYTHON
    node = ddprun.start(*SAVING, "--nproc-per-node", 2, TALLY, env={"PYTHON_EXEC": python})
    assert began(node, 0, 2)[1] > 0
    safe(node, 0)
    finish(ddprun, node)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 9))]
)
def test_killing_everything_at_any_moment_never_goes_back(ddprun, seed):
    dice, before = random.Random(seed), 0
    (ddprun.directory / "grow").touch()
    for _ in range(4):
        job = ddprun.job(*SAVING, TALLY, "--bytes", 2_000_000, workers=1)
        step = began(job[0], 0)[1]
        assert step >= before
        before = step
        # The first snapshot is on its way to disk just then.
        job[0].wait_for(f"rank 0 step {step + dice.randint(1, 8)}$")
        for node in job.nodes:
            node.signal(signal.SIGKILL)
        for node in job.nodes:
            node.wait()
        wait_until(lambda: not ddprun.survivors(), "the workers to go")
