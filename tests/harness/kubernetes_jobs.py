"""The manifests of scripts/kubernetes, run on the tests' cluster.

The cluster has only Kubernetes' own controllers. For the other kinds, a function here makes the
objects that the kind's controller would, with its names and variables.
"""

import copy
import json
import subprocess
from pathlib import Path

import yaml

from harness.kubernetes import READ_ONLY, conditions
from harness.kubernetes_files import IMAGE, NODE
from harness.paths import DDPRUN, PYTHON, ROOT

MANIFESTS = ROOT / "scripts" / "kubernetes"
INDEX = "batch.kubernetes.io/job-completion-index"


def manifest(name):
    return list(yaml.safe_load_all((MANIFESTS / f"{name}.yaml").read_text()))


def make(kind, name, spec, **metadata):
    version = "batch/v1" if kind == "Job" else "v1"
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name} | metadata,
        "spec": spec,
    }


def headless(name, selector, publishes_unready=True):
    spec = {"clusterIP": "None", "publishNotReadyAddresses": publishes_unready}
    return make("Service", name, spec | {"selector": selector})


def add_variables(pod_spec, **variables):
    listed = pod_spec["containers"][0].setdefault("env", [])
    listed += [{"name": name, "value": str(value)} for name, value in variables.items()]


def from_jobset(name, spec):
    (replicated,) = spec["replicatedJobs"]
    job = make("Job", f"{name}-{replicated['name']}-0", replicated["template"]["spec"])
    job["spec"]["template"]["spec"]["subdomain"] = name
    return [headless(name, {"batch.kubernetes.io/job-name": job["metadata"]["name"]}), job]


def from_trainjob(name, spec, runtime):
    service, job = from_jobset(name, runtime["spec"]["template"]["spec"])
    nodes = spec["trainer"]["numNodes"]
    job["spec"] |= {"completions": nodes, "parallelism": nodes}
    pod = job["spec"]["template"]["spec"]
    container = pod["containers"][0]
    container["command"] = spec["trainer"]["command"]
    first = {"PET_MASTER_ADDR": f"{name}-node-0-0.{name}", "PET_MASTER_PORT": 29500}
    add_variables(pod, PET_NNODES=nodes, PET_NPROC_PER_NODE="auto", **first)
    index = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}
    container["env"].append({"name": "PET_NODE_RANK", "valueFrom": index})
    return [service, job]


def from_leaderworkerset(name, spec):
    group = spec["leaderWorkerTemplate"]
    objects = [headless(name, {"set": name})]
    for index in range(group["size"]):
        host = f"{name}-0-{index}" if index else f"{name}-0"
        pod = copy.deepcopy(group["workerTemplate"]["spec"])
        pod |= {"hostname": host, "subdomain": name, "restartPolicy": "Never"}
        leader = f"{name}-0.{name}.default"
        add_variables(
            pod, LWS_LEADER_ADDRESS=leader, LWS_GROUP_SIZE=group["size"], LWS_WORKER_INDEX=index
        )
        objects.append(make("Pod", host, pod, labels={"set": name}))
    return objects


def from_pytorchjob(name, spec):
    roles = spec["pytorchReplicaSpecs"]
    places = [(role, index) for role in roles for index in range(roles[role]["replicas"])]
    first = {"MASTER_ADDR": f"{name}-master-0", "MASTER_PORT": 23456}
    first |= {f"PET_{key}": value for key, value in first.items()}
    objects = []
    for rank, (role, index) in enumerate(places):
        host = f"{name}-{role.lower()}-{index}"
        pod = copy.deepcopy(roles[role]["template"]["spec"])
        pod["restartPolicy"] = roles[role]["restartPolicy"]
        add_variables(pod, RANK=rank, PET_NODE_RANK=rank, PET_NPROC_PER_NODE="auto", **first)
        add_variables(pod, WORLD_SIZE=len(places), PET_NNODES=len(places))
        objects.append(headless(host, {"host": host}, publishes_unready=False))
        objects.append(make("Pod", host, pod, labels={"host": host}))
    return objects


def native_objects(kind):
    *others, last = manifest(kind)
    if kind == "indexed-job":
        return [*others, last]
    controller = {
        "jobset": from_jobset,
        "trainjob": from_trainjob,
        "leaderworkerset": from_leaderworkerset,
        "pytorchjob": from_pytorchjob,
    }[kind]
    return controller(last["metadata"]["name"], last["spec"], *others)


def pod_specs(objects):
    specs = [each["spec"] for each in objects if each["kind"] != "Service"]
    return [spec["template"]["spec"] if "template" in spec else spec for spec in specs]


def container_state(pod):
    return pod["status"].get("containerStatuses", [{}])[0].get("state", {})


def ending(pod):
    """The exit code and the message, once the container has ended."""
    return container_state(pod).get("terminated")


def name_of(state):
    return state["metadata"]["name"]


def index_of(pod):
    return int(pod["metadata"]["annotations"][INDEX])


class Jobs:
    """Makes the Secret as the manual says, and runs a program as the manifests' train.py."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.shared = cluster.directory / "shared"
        self.shared.mkdir()
        key = cluster.directory / "job.key"
        subprocess.run([DDPRUN, "keygen", key], check=True, capture_output=True)
        self.kubectl("create", "secret", "generic", "ddprun", f"--from-file=key={key}")
        self.pods = cluster.watch("/api/v1/pods")
        self.jobs = cluster.watch("/apis/batch/v1/jobs")

    def kubectl(self, *words, text=None):
        return self.cluster.run("kubectl", *words, text=text)

    def start(self, objects, program, *options):
        """The options follow the manifest's, and so replace them."""
        (self.shared / "train.py").write_text(program)
        for spec in pod_specs(objects):
            self._fit_to_cluster(spec, options)
        self.kubectl("create", "--filename=-", text="".join(map(json.dumps, objects)))

    def _fit_to_cluster(self, spec, options):
        spec["nodeName"] = NODE
        (container,) = spec["containers"]
        container |= {"image": IMAGE, "workingDir": str(self.shared)}
        # A pod that asks for no CPU gets next to none on a busy machine.
        container["resources"] = {"requests": {"cpu": "250m"}}
        container["command"][-1:-1] = ["--nproc-per-node=1", *options]
        add_variables(spec, PATH=f"{DDPRUN.parent}:{PYTHON.parent}:/usr/bin")
        for number, path in enumerate(sorted({Path("/usr"), *READ_ONLY, self.shared})):
            name = f"host{number}"
            spec["volumes"].append({"name": name, "hostPath": {"path": str(path)}})
            mount = {"name": name, "mountPath": str(path), "readOnly": path != self.shared}
            container["volumeMounts"].append(mount)

    def logs(self, count):
        """Follows the first pods to run, in the order of their start."""
        started = self.pods.until(lambda pod: "running" in container_state(pod), count)
        return [(pod, self.cluster.follow("logs", "--follow", name_of(pod))) for pod in started]

    def kill(self, name):
        """Ends a pod's container with no warning."""
        pod, *_ = self.pods.until(
            lambda pod: name_of(pod) == name and "running" in container_state(pod)
        )
        container = pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
        self.cluster.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", container)

    def endings(self, count):
        return [ending(pod) for pod in self.pods.until(ending, count)]

    def outcome(self):
        """The Job's last condition, Complete or Failed, and its status."""
        final = {"Complete", "Failed"}
        (job,) = self.jobs.until(lambda job: final & conditions(job).keys())
        (kind,) = final & conditions(job).keys()
        return conditions(job)[kind], job["status"]

    def pods_made(self):
        return len(self.pods.until(bool))

    def __repr__(self):
        events = self.kubectl("get", "events", "--field-selector=type=Warning")
        return events + self.cluster.run("sh", "-c", "tail -vn 40 /var/log/pods/*/*/*.log; true")
