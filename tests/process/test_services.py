"""Sites that run ddprun on every node, played by test hosts with their variables and files."""

import json
import secrets
import signal

import pytest

from harness.processes import UNTIL_GO, Job

DOMAIN = "train.ml.svc.cluster.local"
SAY_PLACE = ["sh", "-c", "echo place $RANK/$WORLD_SIZE $TORCHELASTIC_RUN_ID"]
WAIT = ["sh", "-c", f"echo ready $RANK $$$$; {UNTIL_GO}"]
FAIL_AT_LENGTH = "[ $RANK = 0 ] && exec sleep 600; seq -f %0400g 40 >&2; echo the end >&2; exit 7"


class Pod:
    """A test host with the files that a kubelet gives a pod, and a home of its own."""

    def __init__(self, ddprun, network, name, key=None, entry="key"):
        (self.host,) = network.add(name)
        self.ddprun = ddprun
        self.folder = ddprun.directory / f"pod{len(network.hosts)}"
        self.line = f"{self.host.ip_address}\t{name}.{DOMAIN}\t{name}"
        self.host.know_names(self.line)
        self.log = self.folder / "dev/termination-log"
        self.log.parent.mkdir(parents=True)
        self.log.touch()
        script = f"""
            for each in null zero urandom; do
                touch {self.folder}/dev/$each; mount --bind /dev/$each {self.folder}/dev/$each
            done
            mkdir {self.folder}/dev/shm; mount -n --rbind {self.folder}/dev /dev
            mount -n -t tmpfs tmpfs /var/run
        """
        if key:
            script += f"""
                mkdir -p /var/run/secrets/ddprun/..2027; cd /var/run/secrets/ddprun
                echo {key} >..2027/{entry}; chmod 644 ..2027/{entry}
                ln -s ..2027 ..data; ln -s ..data/{entry} {entry}
            """
        self.host.run("sh", "-ec", script)

    def start(self, *arguments, **variables):
        env = {"KUBERNETES_SERVICE_HOST": "10.211.0.250", "XDG_STATE_HOME": self.folder}
        return self.ddprun.start(*arguments, prefix=self.host.enter, env=env | variables)

    def start_indexed(self, *arguments):
        return self.start(*arguments, JOB_COMPLETION_INDEX=self.host.name.rpartition("-")[2])


def publish(pods):
    """As the cluster's name server does, some time after the pods have started."""
    for pod in pods:
        pod.host.know_names(*(each.line for each in pods))


@pytest.fixture
def pods(ddprun, network):
    key = secrets.token_hex(32)
    return lambda *names, **options: [
        Pod(ddprun, network, name, **{"key": key} | options) for name in names
    ]


def test_an_indexed_job_meets_by_a_name_that_resolves_late(pods):
    both = pods("train-0", "train-1")
    job = Job([pod.start_indexed("--nnodes", 2, *SAY_PLACE) for pod in both])
    job[1].wait_for(f"train-0.{DOMAIN}")
    publish(both)
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert [node.stdout for node in job.nodes] == ["place 0/2 train\n", "place 1/2 train\n"]
    assert "key" not in job[0].stderr
    assert all(pod.log.read_text().startswith("ddprun: job succeeded") for pod in both)


def test_an_indexed_job_without_a_size_is_a_sweep(pods):
    (pod,) = pods("train-3")
    node = pod.start_indexed(*SAY_PLACE)
    assert node.wait() == 0 and node.stdout.startswith("place 0/1 "), node


def test_every_pod_of_a_leader_worker_set_leaves_the_verdict_in_its_log(pods):
    both = pods("lws-0", "lws-0-1")
    publish(both)
    group = {"LWS_GROUP_SIZE": 2, "LWS_LEADER_ADDRESS": f"lws-0.{DOMAIN}"}
    job = Job(
        [
            pod.start("sh", "-c", FAIL_AT_LENGTH, LWS_WORKER_INDEX=at, **group)
            for at, pod in enumerate(both)
        ]
    )
    job.agreed(7, rank=1, host="lws-0-1")
    for pod in both:
        text = pod.log.read_text()
        assert len(text) <= 4096
        assert "root cause: rank 1 on lws-0-1" in text and "the end" in text


def test_a_pod_with_another_secret_is_refused(pods):
    both = pods("train-0") + pods("train-1", key=secrets.token_hex(32))
    publish(both)
    first, second = (pod.start_indexed("--nnodes", 2, *SAY_PLACE) for pod in both)
    assert second.wait() == 125
    assert "does not have this node's key" in both[1].log.read_text()
    first.signal(signal.SIGTERM)
    assert first.wait() == 143 and first.stdout == ""


def test_pods_without_a_secret_meet_and_say_how_to_mount_one(pods):
    both = pods("train-0", "train-1", key=None)
    publish(both)
    job = Job([pod.start_indexed("--nnodes", 2, *SAY_PLACE) for pod in both])
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert "mount a Secret at /var/run/secrets/ddprun" in job[0].stderr


def test_usage_errors_reach_the_termination_log(pods):
    (pod,) = pods("train-1", entry="job.key")
    for options, text in [
        (["--nodes", 2], "unknown option --nodes"),
        (["--nnodes", 2], "has 'job.key', but no entry named 'key'"),
    ]:
        assert pod.start_indexed(*options, "true").wait() == 2
        assert text in pod.log.read_text()


@pytest.mark.parametrize("lost", [0, 2])
def test_a_replaced_pod_rejoins_from_another_address(ddprun, pods, lost):
    three = pods("train-0", "train-1", "train-2")
    publish(three)
    command = ["--nnodes", 3, "--max-restarts", 1, *WAIT]
    job = Job([pod.start_indexed(*command) for pod in three])
    job.ready(1)
    job[lost].signal(signal.SIGKILL)
    job[lost].wait()
    (three[lost],) = pods(f"train-{lost}")
    publish(three)
    job.nodes[lost] = three[lost].start_indexed(*command)
    job[lost].wait_for(f"ready {lost} ")
    ddprun.go()
    assert [node.wait() for node in job.nodes] == [0, 0, 0], job
    assert job[1].report["attempts"] == 2


@pytest.mark.parametrize("deleted", [0, 1])
def test_the_job_waits_for_the_pod_that_follows_a_deleted_one(ddprun, pods, deleted):
    both = pods("train-0", "train-1")
    publish(both)
    command = ["--nnodes", 2, "--max-restarts", 1, *WAIT]
    job = Job([pod.start_indexed(*command) for pod in both])
    job.ready(1)
    job[deleted].signal(signal.SIGTERM)
    assert job[deleted].wait() == 143
    (both[deleted],) = pods(f"train-{deleted}")
    publish(both)
    job.nodes[deleted] = both[deleted].start_indexed(*command)
    job[deleted].wait_for(f"ready {deleted} ")
    ddprun.go()
    assert [node.wait() for node in job.nodes] == [0, 0], job


def test_deleting_every_pod_stops_the_job(pods):
    three = pods("train-0", "train-1", "train-2")
    publish(three)
    job = Job([pod.start_indexed("--nnodes", 3, "--max-restarts", 1, *WAIT) for pod in three])
    job.ready(1)
    for node in job.nodes:
        node.signal(signal.SIGTERM)
    assert [node.wait() for node in job.nodes] == [143] * 3, job


def test_a_name_that_never_resolves_points_at_the_service(pods):
    (pod,) = pods("train-1")
    assert pod.start_indexed("--nnodes", 2, "--join-timeout", 1, "true").wait() == 125
    assert "headless Service" in pod.log.read_text()


def test_the_programs_own_termination_message_is_kept(pods):
    (pod,) = pods("train-0")
    write = "printf mine >/dev/termination-log"
    assert pod.start("sh", "-c", write).wait() == 0
    assert pod.log.read_text() == "mine"
    assert pod.start("sh", "-c", f"{write}; exit 3").wait() == 3
    text = pod.log.read_text()
    assert text.startswith("mine\nddprun: job failed") and text.count("job failed") == 1


@pytest.fixture
def on_skypilot(ddprun, network):
    hosts = network.add("head", "worker")
    env = {
        "SKYPILOT_NUM_NODES": 2,
        "SKYPILOT_NODE_IPS": "\n".join(host.ip_address for host in hosts),
        "SKYPILOT_TASK_ID": "sky-1",
    }
    return lambda rank, *arguments: ddprun.start(
        *arguments, prefix=hosts[rank].enter, env=env | {"SKYPILOT_NODE_RANK": rank}
    )


def test_skypilot(on_skypilot):
    nodes = [on_skypilot(rank, *SAY_PLACE) for rank in (0, 1)]
    assert [node.wait() for node in nodes] == [0, 0], nodes
    job_id = nodes[0].report["job_id"]
    assert job_id.startswith("sky-1-")
    assert [node.stdout for node in nodes] == [f"place {rank}/2 {job_id}\n" for rank in (0, 1)]


def test_different_commands_in_a_task_are_not_merged(on_skypilot):
    first, second = (on_skypilot(rank, *SAY_PLACE, f"shard{rank}") for rank in (0, 1))
    assert second.wait() == 125 and "the ids differ because the commands do" in second.stderr
    first.wait_for("came with job id")
    first.signal(signal.SIGTERM)
    assert first.wait() != 0 and first.stdout == ""


def test_jobs_with_ids_share_a_task_and_their_nodes_may_differ(on_skypilot):
    places = [(name, rank) for rank in (0, 1) for name in "ab"]
    nodes = [on_skypilot(rank, "--rdzv-id", name, *SAY_PLACE, rank) for name, rank in places]
    assert [node.wait() for node in nodes] == [0] * 4, nodes
    assert [node.stdout for node in nodes] == [f"place {rank}/2 {name}\n" for name, rank in places]


def test_sagemaker_meets_by_its_file_and_gets_a_failures_reason(ddprun, network):
    hosts = network.add("algo-1", "algo-2")
    for host in hosts:
        config = {"current_host": host.name, "hosts": ["algo-1", "algo-2"]}
        folder = ddprun.directory / host.name / "ml"
        (folder / "output").mkdir(parents=True)
        (folder / "input/config").mkdir(parents=True)
        (folder / "input/config/resourceconfig.json").write_text(
            json.dumps(config | {"network_interface_name": "eth0"})
        )
    hosts[1].know_names(f"{hosts[0].ip_address} algo-1")

    def start(*program):
        # The tests' Python may be under /opt, so only ddprun's view of it changes.
        enter = ["unshare", "--mount", "sh", "-c", 'mount -n --bind "$0" /opt && exec "$@"']
        return Job(
            [ddprun.start(*program, prefix=[*host.enter, *enter, host.name]) for host in hosts]
        )

    failures = [ddprun.directory / host.name / "ml/output/failure" for host in hosts]
    job = start("sh", "-c", "echo $RANK/$WORLD_SIZE $NCCL_SOCKET_IFNAME")
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert [node.stdout for node in job.nodes] == ["0/2 eth0\n", "1/2 eth0\n"]
    assert not any(failure.exists() for failure in failures)

    start("sh", "-c", FAIL_AT_LENGTH).agreed(7, rank=1)
    for failure in failures:
        text = failure.read_text()
        assert len(text) <= 1024 and "root cause: rank 1 on algo-2" in text and "the end" in text

    assert [node.wait() for node in start("true").nodes] == [0, 0]
    assert not any(failure.exists() for failure in failures)


def test_either_of_two_pods_is_replaced_while_it_hosts_the_server(ddprun, pods):
    both = pods("train-0", "train-1")
    publish(both)
    command = ["--nnodes", 2, "--max-restarts", 2, *WAIT]
    job = Job([pod.start_indexed(*command) for pod in both])
    job.ready(1)
    for lost in (0, 1):
        job[lost].signal(signal.SIGKILL)
        job[lost].wait()
        (both[lost],) = pods(f"train-{lost}")
        publish(both)
        job.nodes[lost] = both[lost].start_indexed(*command)
        job[lost].wait_for(f"ready {lost} ")
        job[1 - lost].wait_for("^ready", 2)
    ddprun.go()
    assert [node.wait() for node in job.nodes] == [0, 0], job
