"""Whether and where a job restarts: by the kind of its error, and by the site's own check."""

import signal

import pytest

from harness.attempts import WORKER, one_each
from harness.processes import Job, free_port, wait_until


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
    flags = ["--nnodes", 2, "--max-restarts", 1, "--rdzv-backend", "c10d"]
    flags += ["--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    flags += ["--health-command", 'echo checking; [ ! -e "sick-$NAME" ] || ! echo "link down" >&2']

    def start(name):
        node = ddprun.start(*flags, *WORKER, env={"NAME": name})
        node.wait_for("nodes joined|starts rank|spare")
        return node

    a, b, spare = map(start, "abc")
    victim = one_each(0, a, b)[0]
    (ddprun.directory / "sick-b").touch()
    victim.crash()
    assert [each.restarts for each in one_each(2, a, spare)] == [1, 1]
    a.wait_for("is set aside: .*--health-command exited with code 1: link down")
    ddprun.go()
    Job([a, b, spare]).agreed(0)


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
