"""Uses ddprun.State without PyTorch, until the file `go` exists.

Its state follows from its rank and step, so it checks each resume itself. It says "safe" whenever
all nodes have a newer snapshot.
"""

import argparse
import os
import random
import time
from pathlib import Path

import ddprun

parser = argparse.ArgumentParser()
parser.add_argument("--bytes", type=int, default=0)
parser.add_argument("--poison", action="store_true", help="from now on, fail at one step")
parser.add_argument("--name", default="tally")
options = parser.parse_args()
rank, attempt = int(os.environ["RANK"]), int(os.environ["DDPRUN_ATTEMPT"])


class Tally:
    def __init__(self):
        self.draws, self.load = [], b""

    def state_dict(self):
        return {"draws": len(self.draws), "sum": sum(self.draws), "load": (self.load,)}

    def load_state_dict(self, stored):
        again = random.Random(rank)
        self.draws = [again.randrange(1000) for _ in range(stored["draws"])]
        assert stored["sum"] == sum(self.draws)
        self.next = again.getstate()


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


random.seed(rank)
tally = Tally()
state = ddprun.State(**{options.name: tally})
assert len(tally.draws) == state.step
assert state.step == 0 or random.getstate() == tally.next
say(f"attempt {attempt}: rank {rank} pid {os.getpid()} began {state.step}")
safe = [state.step]
while not os.path.exists("go"):
    time.sleep(0.01)
    tally.draws.append(random.randrange(1000))
    if os.path.exists("grow") and not tally.load:
        tally.load = bytes([rank]) * options.bytes
    if options.poison and attempt == 0 and len(safe) == 3:
        Path("poison").write_text(str(state.step))
    if os.path.exists("poison") and state.step == int(Path("poison").read_text()):
        raise ArithmeticError("bad batch")
    say(f"rank {rank} step {state.step + 1}")
    state.commit()
    if (newest := state._tracking._snapshots._page[1]) > safe[-1]:
        safe.append(newest)
        say(f"attempt {attempt}: rank {rank} safe {newest}")
