"""What a job leaves behind: ddprun status last, and ddprun timeline in a browser."""

import json
import os
import re
import shutil
import signal
import time
from datetime import datetime

import pytest

from harness.browser import Browser
from harness.paths import ROOT
from harness.processes import UNTIL_GO, wait_until
from harness.programs import END_SOON

pytestmark = pytest.mark.usefixtures("alone")
STORED = ROOT / "tests/stored/history-1.json"
FAILS_ONCE = [
    "sh",
    "-c",
    "if [ $TORCHELASTIC_RESTART_COUNT = 0 ]; then"
    " [ $RANK = 1 ] && echo '<b>no</b> shard' >&2 && exit 7; exec sleep 600; fi",
]
# Texts in the drawings that overlap one another, or are cut off.
CROWDED = """[...document.querySelectorAll('svg')].flatMap(svg => {
  const frame = svg.getBoundingClientRect();
  const texts = [...svg.querySelectorAll('text')];
  const boxes = texts.map(text => text.getBoundingClientRect());
  const meet = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const isCut = box => box.left < frame.left - 1 || box.right > frame.right + 1;
  return texts.filter((_, i) => isCut(boxes[i]) || boxes.slice(0, i).some(b => meet(b, boxes[i])))
    .map(text => text.textContent);
})"""


def histories(tmp_path):
    return sorted(tmp_path.glob("state/ddprun/history/*.json"))


def status_of(ddprun, job="last"):
    return json.loads(ddprun.command("status", job, "--json").stdout)


@pytest.mark.parametrize("way", ["--nproc-per-node 2", "--hosts localhost,localhost", "--nnodes 2"])
def test_status_last_tells_of_each_attempt(ddprun, lab, way):
    if way == "--nnodes 2":
        lab.add_daemons("", "")
    before = time.time()
    node = ddprun.run(*way.split(), "--max-restarts", 1, *FAILS_ONCE)
    after = time.time()
    wait_until(lambda: status_of(ddprun)["outcome"], "the job's end to be recorded")
    text = ddprun.command("status", "last").stdout
    events = re.findall(r"^  \d{4}-\d\d-\d\d \d\d:\d\d:\d\d  (attempt \d \w+)(.*)", text, re.M)
    assert [event for event, _ in events] == [
        f"attempt {number} {word}" for number in (0, 1) for word in ("began", "ended")
    ], text
    assert "rank 1 on" in events[1][1] and events[3][1].endswith("succeeded")
    assert re.search(r"^time: training .*, start-up .*, stalls .*, recovery ", text, re.M)
    assert "not known: how much training was done twice" in text
    for document in (status_of(ddprun), node.report):
        began, ended = (datetime.fromisoformat(document[key]) for key in ("started_at", "ended_at"))
        assert before - 0.01 <= began.timestamp() <= ended.timestamp() <= after + 0.01
        assert 0 <= document["seconds_lost"] <= document["seconds"]


REDOES = """import os, time, ddprun
state = ddprun.State()
while not state._tracking._snapshots.step:
    state.commit()
    if state._tracking._snapshots._page[1] > 0:
        state._tracking._snapshots._page[0] = 1000
        time.sleep(1)
        os._exit(3)
    time.sleep(0.01)
"""


def test_a_resume_is_told_and_its_redone_steps_count_as_lost(ddprun, tmp_path):
    node = ddprun.run("--max-restarts", 1, ddprun.script("a.py", REDOES))
    (step,) = node.wait_for(r"resuming at step (\d+)")
    told = f"attempt 1 resumed at step {step}, from each node's own memory"
    text = ddprun.command("status", "last").stdout
    assert f"{told}; training had come to step 1000" in text and "done twice" not in text
    assert re.search(r"^time: .*, redone steps [1-9][\d.]*s", text, re.M)
    assert node.report["seconds_lost"] >= 1 and status_of(ddprun)["seconds_lost"] >= 1
    ddprun.command("timeline", "last", "--output", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert told in page and "redone steps" in page


def test_a_stall_counts_as_lost_time(ddprun, run_program):
    job = run_program("time.sleep(600 * RANK)\ndist.barrier()", *END_SOON)
    assert job.agreed(124)["seconds_lost"] >= 2.5
    assert re.search(r"stalls [1-9]", ddprun.command("status", "last").stdout)


def test_a_running_job_has_a_history_and_a_killed_one_an_unknown_end(ddprun, tmp_path):
    node = ddprun.start("sh", "-c", UNTIL_GO)
    wait_until(lambda: histories(tmp_path), "the job's record")
    text = ddprun.command("status", "last").stdout
    assert ": running" in text and "attempt 0 began" in text
    assert status_of(ddprun)["ended_at"] is None
    node.signal(signal.SIGKILL)
    node.wait()
    wait_until(lambda: not ddprun.survivors(), "the workers to end")
    assert "not known: what happened after" in ddprun.command("status", "last").stdout


def test_records_are_private_and_bounded_and_go_with_the_logs(ddprun, tmp_path):
    ddprun.run("true")
    (first,) = histories(tmp_path)
    assert (first.stat().st_mode & 0o777, first.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    for number in range(250):
        shutil.copy(first, first.with_name(f"{number:014}-old.json"))
    first.with_name("00000000000300-damaged.json").write_text("{")
    os.utime(first.with_name("pruned"), (0, 0))
    ddprun.run("--log-dir", "logs", "sh", "-c", "exit 3", exit_code=3)
    assert len(histories(tmp_path)) == 200 and first.exists()
    (copy,) = tmp_path.glob("logs/*/history.json")
    assert status_of(ddprun, copy.parent)["exit_code"] == status_of(ddprun)["exit_code"] == 3
    assert ddprun.command("ps").stdout.count("\n") == 1
    assert "exit 3" in ddprun.command("ps", "--all").stdout


@pytest.mark.parametrize("home", ["/nonexistent", "/dev/null", "/proc", None])
def test_a_job_needs_no_home(ddprun, home):
    node = ddprun.run("echo", "fine", env={"XDG_STATE_HOME": None, "HOME": home})
    assert node.stdout == "fine\n" and "warning" not in node.stderr


def test_a_stored_history_opens(ddprun):
    document = status_of(ddprun, STORED)
    assert (document["outcome"], document["attempts"], document["ranks"]) == ("succeeded", 3, 4)
    assert document["seconds_lost"] > 0
    assert "ValueError: bad batch 17" in ddprun.command("status", STORED).stdout


def thousand_nodes(path):
    document = json.loads(STORED.read_text())
    history = document["history"]
    history["hosts"] = [f"rack{node // 40:02}-gpu{node:04}" for node in range(1000)]
    for number, attempt in enumerate(history["attempts"]):
        attempt |= {"nodes": 1000, "hosts": {"ranges": [{"first": 0, "last": 999}], "size": 1000}}
        if attempt["culprit"] is not None:
            attempt["culprit"] = 617 + number
    path.write_text(json.dumps(document))
    return path


def test_the_timeline_reads_well_in_a_browser(ddprun, tmp_path):
    ddprun.run("--hosts", "localhost,localhost", "--max-restarts", 1, *FAILS_ONCE)
    pages = [
        ("last", 2, "<b>no</b> shard"),
        (STORED, 2, "Step time"),
        (thousand_nodes(tmp_path / "large.json"), 1000, "rack15-gpu0617"),
    ]
    with Browser(tmp_path) as browser:
        for number, (job, nodes, text) in enumerate(pages):
            page = tmp_path / f"page{number}.html"
            ddprun.command("timeline", job, "--output", page)
            browser.open(page)
            browser.screenshot(page.with_suffix(".png"))
            shown = browser.evaluate("document.body.innerText")
            assert text in shown and "Time lost" in shown
            assert browser.evaluate("document.querySelectorAll('.lane').length") == nodes
            assert browser.evaluate("document.querySelectorAll('b, script').length") == 0
            assert browser.evaluate(CROWDED) == []
            width, height = browser.evaluate(
                "[document.body.scrollWidth, document.body.scrollHeight]"
            )
            assert width <= 1150 and height < 1600
            requests = browser.of_kind("Network.requestWillBeSent")
            assert [request["request"]["url"] for request in requests] == [page.as_uri()]


def test_a_timeline_that_cannot_be_written_says_why(ddprun):
    refusal = ddprun.command("timeline", STORED, "--output", "absent/page.html", exit_code=2)
    assert "--output cannot write 'absent/page.html'" in refusal.stderr
