"""Deaths for want of memory."""

from harness import cgroups

HOG = """
import os, time
hoard = []
while os.environ["RANK"] == "1" and len(hoard) < 100:
    hoard.append(b"x" * (16 << 20))
time.sleep(600)
"""


def test_a_cgroups_memory_limit(ddprun, need):
    parent = cgroups.own_cgroup("memory") or cgroups.own_cgroup("")
    need(parent, "needs root, to create a memory cgroup")
    with cgroups.child_of(parent) as group:
        limits = [
            each for each in ("memory.limit_in_bytes", "memory.max") if (group / each).exists()
        ]
        need(limits, "the memory controller is not available to this cgroup")
        (group / limits[0]).write_text(str(400 << 20))
        job = ddprun.job(ddprun.script("hog.py", HOG), workers=1, prefix=cgroups.entering(group))
        job.agreed(137, kind="oom", rank=1)
    assert "its cgroup ran out of memory" in job[0].verdict
    assert "the cgroup's limit is 400 MiB" in job[0].verdict


def test_a_full_dev_shm(ddprun, network):
    (host,) = network.add("container")
    host.run("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", "/dev/shm")
    script = ddprun.script(
        "loader.py",
        "import mmap\n"
        "with open('/dev/shm/batch', 'w+b') as file:\n"
        "    file.truncate(8 << 20)\n"
        "    mmap.mmap(file.fileno(), 0).write(bytes(8 << 20))\n",
    )
    node = ddprun.run(script, prefix=host.enter, exit_code=135)
    assert node.report["cause"]["summary"] == "was killed by SIGBUS: /dev/shm is full (4 MiB)"
    assert "line 4 in <module>" in node.verdict
