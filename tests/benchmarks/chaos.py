"""`train` and a PyTorch job, each through many random faults on four test hosts."""

import argparse
import tempfile
import time
from pathlib import Path

from harness.chaos import PROGRAMS, Chaos
from harness.hosts import Network
from harness.processes import Launcher


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=PROGRAMS)
    options = parser.parse_args()
    for program in [options.only] if options.only else PROGRAMS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder, Launcher(Path(folder)) as launcher:
            network = Network(Path(folder))
            try:
                chaos = Chaos(launcher, network, program, options.seed)
                report = chaos.run(options.faults)
            finally:
                network.close()
        print(
            f"{program}: {report['outcome']} after {report['attempts']} attempts and "
            f"{time.monotonic() - began:.0f} s, with nothing left; faults: {dict(chaos.tally)}"
        )


if __name__ == "__main__":
    main()
