"""The shipped manifests, on a real Kubernetes with a kubelet, containerd and CoreDNS."""

import contextlib
import json

import pytest

from harness import kubernetes
from harness.kubernetes_jobs import (
    MANIFESTS,
    Jobs,
    ending,
    index_of,
    name_of,
    native_objects,
    pod_specs,
)
from harness.paths import WORKERS
from harness.processes import json_lines
from harness.programs import PLAIN

pytestmark = pytest.mark.slow

ALL_REDUCE = (WORKERS / "all_reduce.py").read_text()
GLOO = f"""{PLAIN}
import torch, torch.distributed as dist
dist.init_process_group("gloo")
values = torch.ones(1)
dist.all_reduce(values)
"""
UNTIL_GO = f"""{PLAIN}
print("attempt", os.environ["DDPRUN_ATTEMPT"], "rank", RANK, "of", os.environ["WORLD_SIZE"])
while not os.path.exists("go"):
    time.sleep(0.05)
"""


@pytest.fixture
def jobs(request, need, long_run, tmp_path):
    """The test's parameter makes the name server keep answers for 30 s, as in many clusters."""
    problem = kubernetes.why_unavailable()
    need(not problem, problem)
    cluster = kubernetes.Kubernetes(tmp_path, caches_names=getattr(request, "param", False))
    with contextlib.closing(cluster):
        running = Jobs(cluster)
        yield running
        print(running)
    assert not any(group.exists() for group in cluster.cgroups)


def indexed_job(nodes=2):
    service, job = native_objects("indexed-job")
    job["spec"] |= {"completions": nodes, "parallelism": nodes}
    return [service, job]


def assert_all_reduced(jobs):
    pods = jobs.pods.until(ending, 2)
    for pod in pods:
        assert ending(pod)["exitCode"] == 0
        assert "job succeeded" in ending(pod)["message"]
    logs = "".join(jobs.kubectl("logs", name_of(pod)) for pod in pods)
    assert [(row["RANK"], row["total"]) for row in json_lines(logs)] == [("0", 3), ("1", 3)]
    assert "mount a Secret" not in logs


def running_logs(jobs, nodes):
    """Each pod's name and log by its index, once every rank runs."""
    found = {index_of(pod): (name_of(pod), log) for pod, log in jobs.logs(nodes)}
    for index, (_, log) in found.items():
        log.wait_for(f"attempt 0 rank {index} of {nodes}")
    return found


def test_an_indexed_job_of_two_pods_trains_as_one(jobs):
    shipped = MANIFESTS / "indexed-job.yaml"
    jobs.kubectl("create", "--dry-run=server", "--warnings-as-errors", f"--filename={shipped}")
    jobs.start(indexed_job(), ALL_REDUCE)
    assert_all_reduced(jobs)
    assert jobs.outcome()[0]["type"] == "Complete"


@pytest.mark.full
@pytest.mark.parametrize("kind", ["jobset", "leaderworkerset", "pytorchjob", "trainjob"])
def test_the_pods_that_other_controllers_make_train_as_one(jobs, kind):
    jobs.start(native_objects(kind), ALL_REDUCE)
    assert_all_reduced(jobs)


@pytest.mark.full
def test_pods_need_neither_root_nor_a_writable_image(jobs):
    objects = indexed_job()
    (pod,) = pod_specs(objects)
    pod["securityContext"] = {"runAsUser": 61000, "runAsGroup": 61000}
    limits = {"capabilities": {"drop": ["ALL"]}, "allowPrivilegeEscalation": False}
    limits |= {"readOnlyRootFilesystem": True, "seccompProfile": {"type": "RuntimeDefault"}}
    pod["containers"][0]["securityContext"] = limits
    pod["containers"][0]["volumeMounts"].append({"name": "tmp", "mountPath": "/tmp"})
    pod["volumes"].append({"name": "tmp", "emptyDir": {}})
    jobs.start(objects, ALL_REDUCE)
    assert_all_reduced(jobs)


@pytest.mark.full
def test_a_crash_is_named_in_the_pods_status_and_fails_the_job_without_new_pods(jobs):
    program = GLOO + "if RANK == 1:\n    raise ValueError('bad batch')\ndist.all_reduce(values)\n"
    jobs.start(indexed_job(), program, "--max-restarts=1")
    condition, _ = jobs.outcome()
    assert (condition["type"], condition["reason"]) == ("Failed", "PodFailurePolicy")
    for each in jobs.endings(2):
        assert each["exitCode"] == 1
        assert "root cause: rank 1 on train-1" in each["message"]
        assert "ValueError: bad batch" in each["message"]
    assert jobs.pods_made() == 2


@pytest.mark.full
def test_a_hang_is_named_and_gets_new_pods(jobs):
    hang = (
        "if RANK == 1 and not os.path.exists('hung'):\n    open('hung', 'w')\n    time.sleep(600)\n"
    )
    program = f"{GLOO}{hang}dist.all_reduce(values)\ndist.destroy_process_group()\n"
    jobs.start(indexed_job(), program, "--max-restarts=0", "--stall-timeout=15")
    for each in jobs.endings(2)[:2]:
        assert each["exitCode"] == 124
        assert "root cause: rank 1 on train-1" in each["message"]
    condition, status = jobs.outcome()
    assert (condition["type"], status["failed"], status["succeeded"]) == ("Complete", 2, 2)


@pytest.mark.full
def test_deleting_the_job_ends_stubborn_workers_before_the_kubelet_kills_the_pods(jobs):
    stubborn = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: print('saving'))\n"
    jobs.start(indexed_job(), stubborn + UNTIL_GO)
    pods = running_logs(jobs, 2)
    jobs.kubectl("delete", "job", "train", "--wait=false")
    for each in jobs.endings(2):
        assert each["exitCode"] == 143
        assert "job stopped" in each["message"]
    for _, log in pods.values():
        log.wait_for("saving")


@pytest.mark.full
@pytest.mark.parametrize(
    ("jobs", "nodes", "lost", "how"),
    [
        (False, 2, 1, "delete"),
        (False, 2, 0, "delete"),
        (True, 3, 0, "evict"),
        (True, 2, 0, "kill"),
        (False, 2, 1, "kill"),
    ],
    indirect=["jobs"],
)
def test_a_replaced_pod_rejoins_the_others(jobs, nodes, lost, how):
    jobs.start(indexed_job(nodes), UNTIL_GO, f"--nnodes={nodes}")
    pods = running_logs(jobs, nodes)
    name, _ = pods.pop(lost)
    if how == "delete":
        jobs.kubectl("delete", "pod", name, "--wait=false")
    elif how == "evict":
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/default/pods/{name}/eviction"
        jobs.kubectl("create", "--raw", path, "--filename=-", text=json.dumps(eviction))
    else:
        jobs.kill(name)
    for index, (_, log) in pods.items():
        log.wait_for(f"attempt 1 rank {index} of {nodes}")
    (jobs.shared / "go").touch()
    condition, status = jobs.outcome()
    assert (condition["type"], status.get("failed", 0)) == ("Complete", int(how != "evict"))
    assert jobs.pods_made() == nodes + 1


@pytest.mark.full
def test_a_pod_beyond_nnodes_is_a_spare(jobs):
    jobs.start(indexed_job(3), UNTIL_GO)
    # Whichever pod comes last is the spare.
    roles = {
        log.wait_for("attempt 0 rank . of 2|spare")[0]: (name_of(pod), log)
        for pod, log in jobs.logs(3)
        if index_of(pod) != 0
    }
    jobs.kill(roles["attempt 0 rank 1 of 2"][0])
    roles["spare"][1].wait_for("attempt 1 rank 1 of 2")
    # A pod that came after the end would wait for a job that is gone.
    *_, (_, replacement) = jobs.logs(4)
    replacement.wait_for("spare")
    (jobs.shared / "go").touch()
    assert jobs.outcome()[0]["type"] == "Complete"


@pytest.mark.full
def test_the_pods_of_a_sweep_are_not_merged(jobs):
    objects = indexed_job()
    (pod,) = pod_specs(objects)
    pod["containers"][0]["command"].remove("--nnodes=2")
    jobs.start(objects, UNTIL_GO)
    for _, log in jobs.logs(2):
        log.wait_for("attempt 0 rank 0 of 1")
    (jobs.shared / "go").touch()
    assert jobs.outcome()[0]["type"] == "Complete"


@pytest.mark.full
@pytest.mark.parametrize(
    ("mistake", "exit_code", "advice"),
    [
        ("subdomain", 2, "headless Service"),
        ("service", 125, "Service"),
        ("nodes", 2, "--nnodes"),
        ("secret", 2, "no entry named 'key'"),
    ],
)
def test_a_mistake_in_the_manifest_is_explained_in_a_pods_status(jobs, mistake, exit_code, advice):
    objects = indexed_job(3 if mistake == "nodes" else 2)
    (pod,) = pod_specs(objects)
    if mistake == "subdomain":
        del pod["subdomain"]
    elif mistake == "service":
        del objects[0]
    elif mistake == "secret":
        pod["volumes"][0]["secret"]["items"] = [{"key": "key", "path": "job.key"}]
    jobs.start(objects, UNTIL_GO, "--join-timeout=5", "--max-restarts=0")
    # The first pod to fail can take the others with it.
    failed, *_ = jobs.pods.until(lambda pod: advice in (ending(pod) or {}).get("message", ""))
    assert ending(failed)["exitCode"] == exit_code
