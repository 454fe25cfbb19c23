"""Whether and where a job restarts: by the kind of its error, and by the site's own check."""

import signal

import pytest

from harness.attempts import one_each
from harness.elastic import finish, places, starter
from harness.processes import Job, wait_until

CHECK = 'echo checking; [ ! -e "sick-$NAME" ] || ! echo "link down" >&2'


@pytest.mark.parametrize(
    ("text", "attempts"),
    [
        ("def broken(:", 2),
        ("import no_such_module", 2),
        ("import argparse; argparse.ArgumentParser().parse_args(['--lr'])", 2),
        ("raise OSError(5, 'Input/output error')", 3),
    ],
)
def test_only_an_error_that_can_pass_gets_the_whole_budget(ddprun, text, attempts):
    node = ddprun.start("--max-restarts", 2, "--nproc-per-node", 2, ddprun.script("a.py", text))
    assert node.wait() != 0 and node.report["attempts"] == attempts
    assert ("no restart mends" in node.verdict) == (attempts == 2)


def test_a_health_command_vetoes_a_node_and_a_spare_steps_in(ddprun):
    start = starter(ddprun, 2, "--max-restarts", 1, "--health-command", CHECK)
    a, b, spare = (start(env={"NAME": name}) for name in "abc")
    victim = one_each(0, a, b)[0]
    (ddprun.directory / "sick-b").touch()
    victim.crash()
    assert [each.restarts for each in one_each(2, a, spare)] == [1, 1]
    a.wait_for("is set aside: .*--health-command exited with code 1: link down")
    finish(ddprun, a, b, spare)


@pytest.mark.parametrize("has_spare", [True, False])
def test_a_veto_at_the_start_waits_for_a_spare_that_is_a_little_late(ddprun, has_spare):
    flags = ["--max-restarts", 1, "--health-command", CHECK]
    start = starter(ddprun, 2, *flags, last_call=600 if has_spare else 0)
    (ddprun.directory / "sick-a").touch()
    a, b = (start(env={"NAME": name}) for name in "ab")
    if has_spare:
        b.wait_for("the job needs 2 nodes, and has 1")
        spare = start(env={"NAME": "c"})
        assert places(1, spare, b) == [(0, 2, 0), (1, 2, 0)]
        finish(ddprun, a, b, spare)
    else:
        Job([a, b]).agreed(125)
        assert "is set aside" in b.verdict and "link down" in b.verdict


def test_a_veto_with_no_spare_ends_the_job_and_leaves_nothing(ddprun):
    node = ddprun.run(
        "--health-command", "sleep 600 & no-such-check", "touch", "ran", exit_code=125
    )
    assert "--health-command exited with code 127" in node.verdict and "not found" in node.verdict
    assert not (ddprun.directory / "ran").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_health_command_does_not_outlive_the_job(ddprun, number):
    node = ddprun.start("--health-command", "sleep 600 & touch began; wait", "true")
    wait_until((ddprun.directory / "began").exists, "the command")
    node.signal(number)
    node.wait()
    wait_until(lambda: not ddprun.survivors(), "its children to end")
