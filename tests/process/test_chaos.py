"""A short version of `scripts/bench chaos`."""

import pytest

from harness.chaos import Chaos


@pytest.mark.usefixtures("long_run")
@pytest.mark.parametrize(
    ("program", "faults"), [("train", 8), pytest.param("torch", 4, marks=pytest.mark.slow)]
)
def test_a_job_reaches_its_end_through_random_faults(ddprun, network, program, faults):
    assert Chaos(ddprun, network, program, seed=1).run(faults)["attempts"] > 2
