"""What the driver says about the workers' GPUs, against the stand-in NVML."""

import signal

import pytest

from harness.gpus import UUIDS, machine
from harness.processes import UNTIL_GO

QUICKLY = ["--stall-warn", 1]
# They keep coming, because those from before the reporter's first look do not count.
ECC_ERRORS = """while n=$((n + 1)); do
    echo $n > count; mv count gpus/$DDPRUN_GPU_UUID.ecc; sleep 0.1; done"""


@pytest.fixture
def driver(tmp_path):
    (tmp_path / "gpus").mkdir()
    return machine(STAND_IN_GPU_STATE=tmp_path / "gpus")


def test_a_gpu_that_is_already_held(ddprun, driver, tmp_path):
    (tmp_path / f"gpus/{UUIDS[1]}.user.4121").write_text(str(3 << 30))
    (tmp_path / f"gpus/{UUIDS[3]}.user.4122").write_text("1")
    node = ddprun.run("--nproc-per-node", 2, "true", env=driver)
    assert "GPU 1 is already held by pid 4121 (3.0 GiB)" in node.stderr
    assert node.stderr.count("already held") == 1


@pytest.mark.parametrize(
    ("pid", "who"),
    [("$$", "ranks 0-3"), ("$((5000000 + RANK))", "4 processes")],
    ids=["host", "container"],
)
def test_ranks_that_pile_on_one_gpu(ddprun, driver, pid, who):
    hold = f"echo 1 > gpus/{UUIDS[0]}.user.{pid}; exec sleep 600"
    node = ddprun.start(*QUICKLY, "sh", "-c", hold.replace("$$", "$$$$"), env=driver)
    node.wait_for(
        f"{who} hold memory on GPU 0, while GPU 1,2,3 are idle; call torch.cuda.set_device"
    )
    node.signal(signal.SIGTERM)
    assert node.wait() == 143


def test_ranks_on_their_own_gpus_and_a_slow_starter_are_no_pile(ddprun, driver):
    hold = f"""[ $RANK = 3 ] || for gpu in $DDPRUN_GPU_UUID {UUIDS[0]}; do
        echo 1 > gpus/$gpu.user.$$$$; done; sleep 1.5"""
    assert "hold memory" not in ddprun.run(*QUICKLY, "sh", "-c", hold, env=driver).stderr


@pytest.mark.parametrize(
    ("event", "text"),
    [
        ("echo 79 > gpus/$DDPRUN_GPU_UUID.xid", "GPU 2 reported Xid 79: it has fallen off the bus"),
        (ECC_ERRORS, "GPU 2 had an uncorrectable ECC error"),
        ("touch gpus/$DDPRUN_GPU_UUID.lost", "GPU 2 has fallen off the bus"),
    ],
)
def test_a_hanging_rank_whose_gpu_failed_is_the_cause(ddprun, driver, event, text):
    script = f"""[ $RANK = 2 ] && {{ {event}; exec sleep 600; }}
        until [ -e go ]; do sleep 0.01; done; echo 'ncclRemoteError' >&2; exit 1"""
    job = ddprun.job(*QUICKLY, "sh", "-c", script, env=driver)
    job[1].wait_for(f"warning: on .*, rank 2's {text}")
    ddprun.go()
    cause = job.agreed(124, rank=2, summary=text)["cause"]
    assert "take the node out of service" in cause["advice"]


def test_a_programs_own_xid_is_evidence_but_blames_no_hardware(ddprun, driver):
    script = f"echo 31 > gpus/$DDPRUN_GPU_UUID.xid; {UNTIL_GO}; exit 7"
    node = ddprun.start("--nproc-per-node", 1, "sh", "-c", script, env=driver)
    node.wait_for("Xid 31")
    ddprun.go()
    assert node.wait() == 7
    assert "GPU 0 reported Xid 31: a kernel touched memory" in node.verdict
    assert "out of service" not in node.verdict
