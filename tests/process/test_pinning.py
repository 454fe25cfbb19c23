"""Which GPU each worker gets, against the stand-in NVML."""

import pytest

from harness.gpus import UUIDS, machine
from harness.paths import SHOW


def pins(node):
    names = ("CUDA_VISIBLE_DEVICES", "DDPRUN_GPU_INDEX", "LOCAL_RANK", "DDPRUN_GPU_UUID")
    return [tuple(row.get(name) for name in names) for row in node.json_lines()]


def orders(node):
    return {row.get("CUDA_DEVICE_ORDER") for row in node.json_lines()}


def test_an_unset_list_becomes_all_gpus_in_pci_order_with_one_worker_each(ddprun):
    node = ddprun.run(SHOW, env=machine(CUDA_DEVICE_ORDER="FASTEST_FIRST"))
    assert pins(node) == [("0,1,2,3", str(i), str(i), UUIDS[i]) for i in range(4)]
    assert orders(node) == {"PCI_BUS_ID"}


def test_an_empty_list_means_no_gpu_and_no_warning(ddprun):
    node = ddprun.run(SHOW, env=machine("", DDPRUN_GPU_INDEX=3))
    assert pins(node) == [("", None, "0", None)]
    assert "warning" not in node.stderr


def test_a_permuted_list_keeps_its_order_and_its_order_variable(ddprun):
    node = ddprun.run(SHOW, env=machine("3,1", CUDA_DEVICE_ORDER="PCI_BUS_ID"))
    assert pins(node) == [("3,1", "0", "0", UUIDS[3]), ("3,1", "1", "1", UUIDS[1])]

    # CUDA's default order may not be NVML's, so the UUID is not known.
    node = ddprun.run(SHOW, env=machine("3,1"))
    assert pins(node) == [("3,1", "0", "0", None), ("3,1", "1", "1", None)]
    assert orders(node) == {None}


def test_uuids_keep_their_spelling(ddprun):
    visible = f"GPU-cccc,{UUIDS[0]}"
    assert pins(ddprun.run(SHOW, env=machine(visible))) == [
        (visible, "0", "0", UUIDS[2]),
        (visible, "1", "1", UUIDS[0]),
    ]


@pytest.mark.parametrize(("visible", "expected"), [("MIG-y,MIG-x", "yx"), (None, "xyz")])
def test_each_worker_sees_only_its_own_mig_instance(ddprun, visible, expected):
    node = ddprun.run(SHOW, env=machine(visible, [f"{UUIDS[0]}+MIG-x+MIG-y", f"{UUIDS[1]}+MIG-z"]))
    assert pins(node) == [(f"MIG-{each}", "0", "0", f"MIG-{each}") for each in expected]


@pytest.mark.parametrize("flags", [["--gpu-visibility", "own"], ["--virtual-local-rank"]])
def test_own_visibility(ddprun, flags):
    node = ddprun.run(*flags, SHOW, env=machine("2,0"))
    assert pins(node) == [("2", "0", "0", None), ("0", "0", "0", None)]


@pytest.mark.parametrize("count", [2, "auto"])
def test_two_nodes_on_one_machine_get_disjoint_slices(ddprun, count):
    job = ddprun.job(SHOW, workers=count, env=machine())
    job.agreed(0)
    assert pins(job[0]) == [("0,1", "0", "0", UUIDS[0]), ("0,1", "1", "1", UUIDS[1])]
    assert pins(job[1]) == [("2,3", "0", "0", UUIDS[2]), ("2,3", "1", "1", UUIDS[3])]


def test_too_few_gpus_for_two_nodes_leaves_both_without(ddprun):
    job = ddprun.job(SHOW, workers=4, env=machine())
    job.agreed(0)
    for node in job.nodes:
        assert pins(node) == [(None, None, str(i), None) for i in range(4)]
        assert "8 workers, counting other nodes on this machine, but 4 GPUs" in node.stderr

    job = ddprun.job("--device", "cuda", SHOW, workers=4, env=machine())
    job.agreed(2, kind="spawn")
    assert job[0].stdout == job[1].stdout == ""


def test_more_workers_than_gpus(ddprun):
    node = ddprun.run("--nproc-per-node", 3, SHOW, env=machine("1,0"))
    assert pins(node) == [("1,0", None, str(i), None) for i in range(3)]
    assert "3 workers but 2 GPUs in CUDA_VISIBLE_DEVICES, so no GPU is assigned" in node.stderr

    node = ddprun.run(
        "--nproc-per-node", 3, "--device", "cuda", SHOW, env=machine("1,0"), exit_code=2
    )
    assert "lower --nproc-per-node" in node.verdict


def test_device_cpu_assigns_nothing(ddprun):
    assert pins(ddprun.run("--device", "cpu", SHOW, env=machine("1,0"))) == [
        ("1,0", None, "0", None)
    ]


def test_a_broken_gpu_is_left_out_and_the_rest_go_by_uuid(ddprun):
    node = ddprun.run(SHOW, env=machine(gpus=[UUIDS[0], "broken", UUIDS[2]]))
    visible = f"{UUIDS[0]},{UUIDS[2]}"
    assert pins(node) == [(visible, "0", "0", UUIDS[0]), (visible, "1", "1", UUIDS[2])]
    assert "GPU 1 does not answer" in node.stderr


@pytest.mark.parametrize(
    ("driver", "warning"), [("hang", "did not answer within 10s"), ("crash", "crashed")]
)
def test_when_the_driver_cannot_be_asked_the_list_is_taken_at_its_word(ddprun, driver, warning):
    node = ddprun.run(SHOW, env=machine("7,5", [driver]))
    assert pins(node) == [("7,5", "0", "0", None), ("7,5", "1", "1", None)]
    assert f"NVML {warning}" in node.stderr
