"""Nodes with AMD GPUs, against a stand-in for the driver's files."""

import os
import re
import shlex

import pytest

from harness import hosts
from harness.gpus import (
    AMD_LISTS,
    INTEGRATED,
    MI300X,
    RADEON,
    UUIDS,
    AmdMachine,
    Port,
    machine,
)
from harness.paths import DDPRUN, TRAIN

ROCR, HIP, CUDA = AMD_LISTS
# Each variable that is unset shows as "-".
SHOWN = (*AMD_LISTS, "LOCAL_RANK", "DDPRUN_GPU_INDEX", "DDPRUN_GPU_UUID", "DDPRUN_GPU_VENDOR")
SHOW_PIN = ["sh", "-c", "echo pin $RANK " + " ".join(f'"$${{{name}--}}"' for name in SHOWN)]
WITHOUT_PRIVILEGES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
uuid = AmdMachine.uuid


def pins(output, fields=5):
    rows = sorted(re.findall(r"\bpin (\d+) (.*)", output), key=lambda row: int(row[0]))
    return [" ".join(row.split(" ")[:fields]) for _, row in rows]


def gpu_warnings(node):
    """Others, as of too few CPUs, depend on the machine that runs the tests."""
    return re.findall(r"warning: .*(?:GPU|ROC|HIP).*", node.stderr)


def names_nvidia(text):
    return re.findall(r"(?i)nvidia|nvml|nvlink|cuda", text)


@pytest.fixture
def amd(ddprun, need, tmp_path):
    """Makes the machine on which all of the test's commands run."""
    need(not hosts.why_unavailable(), "user namespaces are not allowed here")

    def make(*targets):
        made = AmdMachine(tmp_path / "amd", *targets)
        ddprun.prefix = made.enter
        for name in AMD_LISTS:
            ddprun.environment.pop(name, None)
        return made

    return make


@pytest.fixture
def four(amd):
    return amd(*[MI300X] * 4)


@pytest.mark.parametrize("flags", [[], ["--nproc-per-node", "gpu"], ["--nproc-per-node", "auto"]])
def test_each_gpu_gets_a_worker(ddprun, four, flags):
    node = ddprun.run(*flags, *SHOW_PIN)
    assert pins(node.stdout, 7) == [f"- - 0,1,2,3 {i} {i} {uuid(i)} amd" for i in range(4)]
    assert not gpu_warnings(node)


@pytest.mark.parametrize(
    ("given", "lists", "owners"),
    [
        ({HIP: "3,1"}, "- 3,1 3,1", [3, 1]),
        ({CUDA: "3,1"}, "- - 3,1", [3, 1]),
        ({HIP: uuid(2), CUDA: "0,1"}, "- 2 2", [2]),
        ({ROCR: f"3,{uuid(1)}"}, f"3,{uuid(1)} - 0,1", [3, 1]),
        ({ROCR: "3,2,1", CUDA: "2,0"}, "3,2,1 2,0 2,0", [1, 3]),
        (dict.fromkeys(AMD_LISTS, "2,3"), "2,3 0,1 0,1", [2, 3]),
    ],
)
def test_the_two_filters_apply_in_turn(ddprun, four, given, lists, owners):
    expected = [f"{lists} {local} {local} {uuid(gpu)}" for local, gpu in enumerate(owners)]
    assert pins(ddprun.run(*SHOW_PIN, env=given).stdout, 6) == expected


@pytest.mark.parametrize("flags", [["--gpu-visibility", "own"], ["--virtual-local-rank"]])
def test_a_worker_sees_only_its_own_gpu(ddprun, four, flags):
    node = ddprun.run(*flags, *SHOW_PIN, env={ROCR: "2,3", CUDA: "2,3"})
    assert pins(node.stdout, 6) == [f"2,3 0 0 0 0 {uuid(2)}", f"2,3 1 1 0 0 {uuid(3)}"]


@pytest.mark.parametrize("name", AMD_LISTS)
def test_an_empty_list_of_any_kind_asks_for_no_gpu(ddprun, four, name):
    node = ddprun.run("sh", "-c", "echo gpu=$DDPRUN_GPU_INDEX", env={name: ""})
    assert node.stdout == "gpu=\n" and not gpu_warnings(node)


def test_a_list_that_leaves_nothing_is_explained_in_amds_terms(ddprun, four):
    node = ddprun.run("--nproc-per-node", "gpu", "true", env={ROCR: "2,3", HIP: "3"}, exit_code=2)
    assert f"{HIP} entry '3' names no GPU of the 2 that {ROCR} leaves" in node.stderr
    assert f"check rocminfo and {HIP}" in node.stderr
    assert not names_nvidia(node.stderr)


def test_gpus_that_a_container_lacks_are_not_numbered(ddprun, amd):
    gpus = amd(*[MI300X] * 11)
    for index in (0, 1, 3, 4, 5, 6, 7, 8):
        gpus.render_node(index).unlink()
    expected = [f"- - 0,1,2 {local} {local} {uuid(gpu)}" for local, gpu in enumerate([2, 9, 10])]
    assert pins(ddprun.run(*SHOW_PIN).stdout, 6) == expected


def test_gpus_that_may_not_be_opened_stop_the_job(ddprun, four):
    four.render_node(1).chmod(0)
    node = ddprun.run("true", prefix=WITHOUT_PRIVILEGES, exit_code=125)
    assert "/dev/dri/renderD129 cannot be opened: Permission denied" in node.verdict
    assert "usually render" in node.verdict and not names_nvidia(node.stderr)
    ddprun.run("--device", "cpu", "true", prefix=WITHOUT_PRIVILEGES)
    four.render_node(1).chmod(0o600)
    (four.dev / "kfd").unlink()
    assert "/dev/kfd cannot be opened" in ddprun.command("check", exit_code=125).stdout


def test_a_radeon_that_may_not_be_opened_is_only_a_warning(ddprun, amd):
    (amd(RADEON).dev / "kfd").chmod(0)
    node = ddprun.run(*SHOW_PIN, prefix=WITHOUT_PRIVILEGES)
    assert pins(node.stdout) == ["- - - 0 -"] and "/dev/kfd cannot be opened" in node.stderr


def test_an_integrated_gpu_is_used_only_on_request(ddprun, amd):
    gpus = amd(INTEGRATED)
    node = ddprun.run("--nproc-per-node", 2, *SHOW_PIN)
    assert pins(node.stdout) == ["- - - 0 -", "- - - 1 -"] and not gpu_warnings(node)
    assert pins(ddprun.run("--nproc-per-node", "gpu", *SHOW_PIN).stdout) == ["- - 0 0 0"]
    assert pins(ddprun.run(*SHOW_PIN, env={HIP: "0"}).stdout) == ["- 0 0 0 0"]
    gpus.add(RADEON)
    assert pins(ddprun.run(*SHOW_PIN).stdout) == ["- - 1 0 0"]


@pytest.mark.parametrize(
    ("target", "is_loaded"), [(INTEGRATED, False), (INTEGRATED, True), (RADEON, True)]
)
def test_an_nvidia_node_with_a_radeon_stays_one(ddprun, amd, target, is_loaded):
    gpus = amd(target)
    if is_loaded:
        (gpus.dev / "nvidiactl").touch()
    node = ddprun.run(*SHOW_PIN, env=machine(gpus=UUIDS[:2], **{ROCR: "0"}))
    assert pins(node.stdout, 7) == [f"0 - 0,1 {i} {i} {UUIDS[i]} nvidia" for i in range(2)]


def test_agents_on_one_machine_divide_the_partitions_of_a_gpu(ddprun, amd):
    gpus = amd()
    for partition in range(4):
        gpus.add(MI300X, card=0, partition=partition)
    job = ddprun.job(*SHOW_PIN)
    job.agreed(0)
    assert pins(job[0].stdout, 6) == ["- - 0,1 0 0 -", "- - 0,1 1 1 -"]
    assert pins(job[1].stdout, 6) == ["- - 2,3 0 0 -", "- - 2,3 1 1 -"]


def test_nodes_that_a_launcher_starts_get_rocms_variables(ddprun, four):
    given = {ROCR: "1,3", "RCCL_MSCCL_ENABLE": "0", "HSA_NO_SCRATCH_RECLAIM": "1"}
    show = "echo pin $RANK $RCCL_MSCCL_ENABLE $HSA_NO_SCRATCH_RECLAIM $DDPRUN_GPU_UUID"
    node = ddprun.run("--hosts", "localhost,localhost", "sh", "-c", show, env=given)
    assert pins(node.stdout) == [f"0 1 {uuid(1)}", f"0 1 {uuid(3)}"]


def test_workers_are_bound_beside_their_gpus_or_partitions(ddprun, amd, need):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    need(len(cpus) == 2, "needs two CPUs")
    gpus = amd(MI300X, MI300X)
    gpus.add(MI300X, card=1, partition=1)
    for node, cpu in enumerate(cpus):
        (gpus.folder / f"cpu/cpu{cpu}/node{node}").mkdir(parents=True)
        (gpus.folder / f"pci/devices/0000:1{node}:00.0").mkdir(parents=True)
        (gpus.folder / f"pci/devices/0000:1{node}:00.0/numa_node").write_text(f"{node}\n")
    worker = ["sh", "-c", "echo pin $RANK $(taskset -cp ${$} | cut -d: -f2)"]
    node = ddprun.run("--numa-binding", "node", *worker, env={ROCR: "2,0,1"})
    assert pins(node.stdout) == [str(cpus[1]), str(cpus[0]), str(cpus[1])]


def test_a_dry_run_names_the_machines_gpus_and_the_variable_that_chose_them(ddprun, four):
    shown = ddprun.command("--dry-run", "true", env={ROCR: "2,3", HIP: "1"}).stdout
    assert re.findall(r"local rank (\d) +(\S+) +GPU (\d)", shown) == [("0", HIP, "3")]


def test_a_daemon_keeps_each_job_to_its_own_gpus(ddprun, four, lab):
    lab.add_daemons(None)
    waiter = [*SHOW_PIN[:2], SHOW_PIN[2] + "; until [ -e go ]; do sleep 0.01; done"]
    jobs = [lab.submit("--nproc-per-node", 1, *waiter)]
    ddprun.environment[HIP] = "0,3,2"
    jobs.append(lab.submit(*waiter))
    assert "holds GPU 0" in ddprun.command("submit", "true", exit_code=125).stderr
    jobs.append(lab.submit("--device", "cpu", *waiter))
    ddprun.go()
    first, second, third = (pins(ddprun.command("logs", "-f", job).stdout) for job in jobs)
    assert first == [f"{uuid(0)} 0 0 0 0"]
    assert second == [f"{uuid(3)},{uuid(2)} 0,1 0,1 {i} {i}" for i in range(2)]
    assert third == ["   0 -"]


def test_a_check_lists_the_gpus_and_says_that_rccl_is_not_tested(ddprun, four):
    table = ddprun.command("check", env={HIP: "0,1"}).stdout
    assert "4 x AMD gfx942 with 304 CUs" in table and "RCCL is not tested" in table
    assert not names_nvidia(table)


def test_rdma_ports_are_watched_as_rccls_file_selects_them(ddprun, four, tmp_path):
    class Unmounted:
        def run(self, *_):
            pass

    Port(Unmounted(), four.folder / "class").set("state", "2: INIT")
    for warns in (True, False):
        job = ddprun.job("true", env={"HOME": tmp_path})
        job.agreed(0)
        assert ("InfiniBand port mlx5_0:1" in job[0].stderr) == warns, job
        (tmp_path / ".rccl.conf").write_text("NCCL_IB_HCA=^mlx5_0\n")


def test_a_gpus_fault_is_named_from_rocms_last_words(ddprun, four):
    words = "HW Exception by GPU node-2 (Agent handle: 0x55) reason :ECC"
    script = f"[ $RANK = 1 ] || exec sleep 600; echo '{words}' >&2; kill -ABRT ${{$}}"
    node = ddprun.run("sh", "-c", script, exit_code=134)
    assert "rank 1" in node.verdict and "take the node out of service" in node.verdict


# As much of PyTorch as the hook looks at.
TORCH_WITHOUT_GPUS = """import os, sys, types
sys.modules["torch._C"] = _C = types.SimpleNamespace(_cuda_getDeviceCount=lambda: 0)
sys.modules["torch.version"] = types.SimpleNamespace(hip=os.environ.get("BUILT_FOR_HIP"))
"""


@pytest.mark.parametrize(
    ("hip", "hides", "code", "words"),
    [
        ("7.0", "UNRELATED", 1, "HIP finds none"),
        ("7.0", HIP, 0, None),
        ("7.0", CUDA, 0, None),
        (None, "UNRELATED", 0, "not built for ROCm"),
    ],
)
def test_pytorch_does_not_fall_back_to_the_cpu_unnoticed(ddprun, amd, hip, hides, code, words):
    amd(MI300X)
    ddprun.script("torch.py", TORCH_WITHOUT_GPUS)
    count = "torch._C._cuda_getDeviceCount()"
    text = f"import os, torch\nos.environ['{hides}'] = ''\n{count}\n{count}\n"
    node = ddprun.run(ddprun.script("count.py", text), env={"BUILT_FOR_HIP": hip}, exit_code=code)
    assert words in node.stderr if words else "GPU, but" not in node.stderr, node
    assert node.stderr.count("not built for ROCm") == (hip is None)


def test_train_runs_on_the_cpu_and_says_so(ddprun, amd):
    amd(MI300X, MI300X)
    node = ddprun.run(TRAIN, "--generated", "--steps", 2)
    assert node.stderr.count("no code for AMD GPUs") == 1 and "Gloo" in node.stdout, node


@pytest.mark.full
@pytest.mark.parametrize("cluster", ["linuxproc", "cgroup"], indirect=True)
def test_slurms_gpus_are_used_with_or_without_its_cgroups(request, cluster, on_login, tmp_path):
    gpus = AmdMachine(tmp_path / "amd", *[MI300X] * 4)
    for index in range(4):
        gpus.render_node(index).unlink()
        gpus.render_node(index).symlink_to(cluster.directory / f"gpu{index}")
    worker = shlex.join([*gpus.enter, str(DDPRUN), *SHOW_PIN])
    holder = on_login(
        "srun -w node1 --gres=gpu:2 sh -c 'echo holding; until [ -e go ]; do sleep 0.1; done'"
    )
    holder.wait_for("holding")
    layouts = ["--gres=gpu:2"]
    if request.node.callspec.params["cluster"] == "linuxproc":
        layouts.append("-n2 --gpus-per-task=1")
    for layout in layouts:
        shell = on_login(f"srun -N1 -w node1 {layout} {worker}")
        assert shell.wait() == 0, shell
        rows = [row.split(" ")[2:] for row in pins(shell.stdout, 6)]
        assert rows == [["0,1", str(i), str(i), uuid(2 + i)] for i in range(2)], shell
    (tmp_path / "go").touch()
    assert holder.wait() == 0
