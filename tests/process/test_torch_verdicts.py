"""The fault matrix for real PyTorch with Gloo."""

import json
import os
import signal

import pytest

from harness.paths import PYTHON, WORKERS

FAULTS = WORKERS / "torch_faults.py"


@pytest.mark.parametrize(
    ("fault", "rank", "exit_code", "kind", "text"),
    [
        ("raise", 0, 1, "exception", 'raise ValueError("bad batch 17")'),
        ("raise", 3, 1, "exception", "in go_wrong"),
        ("slow-finally", 2, 1, "exception", "ValueError: bad batch 17"),
        ("segfault", 1, 139, "signal", "in go_wrong"),
        ("abort", 2, 134, "signal", "in go_wrong"),
        ("kill", 3, 137, "signal", "was killed by SIGKILL"),
        ("exit", 2, 3, "exit", "giving up on this shard"),
        ("leave", 0, 1, "early_exit", "still needed it"),
        ("leave", 3, 1, "early_exit", "still needed it"),
    ],
)
@pytest.mark.slow
def test_one_fault(ddprun, fault, rank, exit_code, kind, text):
    job = ddprun.job(FAULTS, f"{rank}:{fault}")
    report = job.agreed(exit_code, kind=kind, rank=rank, node_rank=rank // 2)
    assert text in job[0].verdict
    assert report["other_causes"] == []
    if fault == "slow-finally":
        assert "clean-up done" in job[1].stdout


@pytest.mark.parametrize("fault", ["endless-finally", "raise-with-thread", "raise-with-atexit"])
@pytest.mark.slow
def test_an_exception_in_a_process_that_never_exits(ddprun, fault):
    job = ddprun.job("--teardown-timeout", 1, FAULTS, f"1:{fault}", workers=1)
    job.agreed(1, kind="exception", rank=1, summary="ValueError: bad batch 17")
    assert "did not end within 1s" in job[1].stderr


@pytest.mark.slow
def test_the_other_node_is_told_when_it_is_in_no_collective(ddprun):
    job = ddprun.job(FAULTS, "1:raise", "--idle", workers=1)
    assert job.agreed(1, rank=1)["consequences"] == "rank 0 was stopped by ddprun"


@pytest.mark.slow
def test_the_same_error_everywhere(ddprun):
    job = ddprun.job(FAULTS, "all:raise")
    job.agreed(1, kind="exception", ranks="0-3")
    assert job[0].verdict.count("ValueError: bad batch 17") == 1


@pytest.mark.slow
def test_two_different_errors(ddprun):
    report = ddprun.job(FAULTS, "0:raise", "3:raise-other").agreed(1)
    causes = {
        cause["rank"]: cause["summary"] for cause in [report["cause"], *report["other_causes"]]
    }
    assert causes == {0: "ValueError: bad batch 17", 3: "KeyError: 'no such layer'"}


def test_the_rank_that_did_not_time_out_is_named(ddprun):
    job = ddprun.job("--teardown-timeout", 2, FAULTS, "1:hang", "--timeout", 3)
    job.agreed(124, kind="stall", rank=1)


@pytest.mark.parametrize(
    ("fault", "exit_code", "kind"),
    [("raise", 1, "exception"), ("slow-finally", 1, "exception"), ("leave", 1, "early_exit")],
)
@pytest.mark.slow
def test_without_the_hook_the_verdict_comes_from_stderr(ddprun, fault, exit_code, kind):
    job = ddprun.job("--no-python-hook", "--teardown-timeout", 20, FAULTS, f"1:{fault}", workers=1)
    job.agreed(exit_code, kind=kind, rank=1)
    assert kind != "exception" or "    ValueError: bad batch 17\n" in job[0].verdict


def test_records_error_file_is_read(ddprun, tmp_path):
    script = ddprun.script(
        "recorded.py",
        "import os\n"
        "from torch.distributed.elastic.multiprocessing.errors import record\n"
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n"
        "@record\n"
        "def main():\n"
        "    raise ValueError('only in the file')\n"
        "main()\n",
    )
    node = ddprun.run(
        "--no-python-hook", script, exit_code=1, env={"TORCHELASTIC_ERROR_FILE": "own.json"}
    )
    assert node.report["cause"]["summary"] == "ValueError: only in the file"
    assert "line 6, in main" in node.verdict
    assert json.loads((tmp_path / "own.json").read_text())["message"]["errorCode"] == 1


@pytest.mark.slow
def test_behind_a_wrapper_that_carries_on(ddprun):
    wrapper = f'"{PYTHON}" -u "{FAULTS}" 1:raise; [ $RANK = 0 ] && exit 1; sleep 600'
    ddprun.job("bash", "-c", wrapper, workers=1).agreed(1, kind="exception", rank=1)


@pytest.mark.slow
def test_a_killed_agent_is_the_cause_and_its_victims_are_not(ddprun):
    job = ddprun.job(FAULTS, workers=1)
    job.ready(1)
    os.kill(job[1].pid, signal.SIGKILL)
    assert job[0].wait() == 125
    assert job[0].report["cause"]["node_rank"] == 1
    assert job[0].report["consequences"] == "rank 1 was lost; rank 0 lost a peer"
    job[1].wait()


@pytest.mark.slow
def test_a_cut_is_a_lost_node_as_soon_as_workers_fail_too(ddprun, network):
    hosts = network.add("gpu01", "gpu02")
    job = ddprun.job(FAULTS, "--timeout", 3, workers=1, hosts=hosts)
    job.ready(1)
    hosts[1].filter_input("drop")
    for node, other in zip(job.nodes, ("gpu02", "gpu01")):
        assert node.wait() == 125
        assert (node.report["cause"]["kind"], node.report["cause"]["host"]) == ("node_lost", other)
