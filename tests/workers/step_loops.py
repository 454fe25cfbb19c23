"""Loops by steps, with random numbers drawn above them. It prints each step's number.

usage: step_loops.py SHAPE [STEP...]
In attempt N, it kills itself before the Nth of those steps, once the attempt has a snapshot.
"""

import os
import random
import signal
import sys
import time

import ddprun

shape, faults = sys.argv[1], list(map(int, sys.argv[2:]))[int(os.environ["DDPRUN_ATTEMPT"]) :]
TOTAL = 12


def train_one(step, noise):
    if faults and step == faults[0]:
        snapshots = state._tracking._snapshots
        while snapshots._page[1] <= (snapshots.step or 0):
            time.sleep(0.002)
        os.kill(os.getpid(), signal.SIGKILL)
    drawn = random.random()
    print(step, state.step, drawn + noise, flush=True)
    if state._tracking:
        state._tracking._snapshots._is_owed = True
    state.commit()


def train_from(first, noise):
    for step in range(first, TOTAL):
        train_one(step, noise)


random.seed(0)
state = ddprun.State()
is_resumed = state.step > 0
noise = 0 if shape == "late" else random.random()
if shape == "for":
    if not is_resumed:
        assert state.step == 0
    for step in range(state.step, TOTAL):
        train_one(step, noise)
elif shape == "while":
    random.seed(1)
    while state.step < TOTAL:
        train_one(state.step, noise)
elif shape == "call":
    train_from(state.step, noise)
elif shape == "batches":
    for _ in range(state.epoch, 2):
        for _ in state.batches(range(TOTAL // 2)):
            train_one(state.step, noise)
elif shape == "late":
    # It reads its step only after a step's own numbers.
    while True:
        noise = random.random()
        train_one(state.step, noise)
        if state.step == TOTAL:
            break
elif shape == "nested":
    for end in (TOTAL // 2, TOTAL):
        noise = random.random()
        for step in range(state.step, end):
            train_one(step, noise)
