"""What watching for stalls costs a step.

The cost is far below the noise between two runs, so it is found in two ways that can show it: from
the CPU time of the threads that do the watching, and from runs that are polled 40 times as often.
"""

import statistics
import subprocess
import time

from benchmarks.training import ENVIRONMENT, PROGRAMS, command, samples_per_second
from harness.processes import children_of, cpu_seconds, threads_of

SECONDS = 20
PAIRS = 8
OFTEN, TIMES_AS_OFTEN = "1.5", 40


def watchers(agent):
    """The agent's threads, and each worker's second thread, which is the one that answers it."""
    workers = children_of(children_of(agent)[0])
    return threads_of(agent) + [threads_of(worker)[1] for worker in workers]


def cpu_share(program):
    job = subprocess.Popen(
        command(program, 200_000),
        env=ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    time.sleep(10)
    threads = watchers(job.pid)
    before = cpu_seconds(threads)
    time.sleep(SECONDS)
    share = (cpu_seconds(threads) - before) / SECONDS
    job.terminate()
    job.wait()
    return share


def main():
    for name, program in PROGRAMS.items():
        print(f"{name}: the agent and the answering threads use {cpu_share(program):.3%} of a core")
        losses = [
            samples_per_second(program, "--stall-warn", "off")
            / samples_per_second(program, "--stall-warn", OFTEN)
            - 1
            for _ in range(PAIRS)
        ]
        mean, error = statistics.mean(losses), statistics.stdev(losses) / PAIRS**0.5
        print(
            f"{name}: polled {TIMES_AS_OFTEN} times as often, a step is {mean:+.1%} ± {error:.1%}"
        )
        print(f"{name}: which makes {mean / TIMES_AS_OFTEN:+.2%} ± {error / TIMES_AS_OFTEN:.2%}")


if __name__ == "__main__":
    main()
