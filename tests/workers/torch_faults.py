"""usage: torch_faults.py RANK:FAULT... [--idle] [--timeout SECONDS] [--after SECONDS] [--cuda]

An ordinary job, on Gloo or NCCL, in which the given ranks go wrong. It knows nothing of ddprun.
"""

import argparse
import atexit
import ctypes
import datetime
import itertools
import os
import signal
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist


def clean_up_slowly(seconds):
    dist.destroy_process_group()
    time.sleep(seconds)
    print("clean-up done")


def go_wrong(fault):
    print(f"fault at {time.monotonic()}")
    if fault == "raise":
        raise ValueError("bad batch 17")
    if fault == "raise-other":
        raise KeyError("no such layer")
    if fault in ("slow-finally", "endless-finally"):
        try:
            raise ValueError("bad batch 17")
        finally:
            clean_up_slowly(3 if fault == "slow-finally" else 600)
    if fault == "raise-with-thread":
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise ValueError("bad batch 17")
    if fault == "raise-with-atexit":
        atexit.register(time.sleep, 600)
        raise ValueError("bad batch 17")
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "abort":
        os.abort()
    if fault == "exit":
        print("giving up on this shard", file=sys.stderr)
        sys.exit(3)
    if fault == "leave":
        sys.exit(0)
    if fault == "hang":
        time.sleep(600)
    if fault == "gpu-memory":
        torch.empty(1 << 45, device="cuda")
    if fault == "gpu-ordinal":
        torch.cuda.set_device(99)
    if fault == "gpu-assert":
        torch.ones(3, device="cuda")[torch.tensor([7], device="cuda")].item()
    raise SystemExit(f"unknown fault {fault}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("faults", nargs="*")
    parser.add_argument("--idle", action="store_true", help="the others are in no collective")
    parser.add_argument("--timeout", type=float, default=120)
    parser.add_argument("--after", type=float, default=0)
    parser.add_argument("--cuda", action="store_true")
    options = parser.parse_args()
    faults = dict(each.split(":") for each in options.faults)

    dist.init_process_group("nccl" if options.cuda else "gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=options.timeout))
    fault = faults.get(str(dist.get_rank()), faults.get("all"))
    dist.barrier()
    print(f"ready {dist.get_rank()} {os.getpid()}")
    due = time.monotonic() + options.after
    held = []
    for step in itertools.count():
        values = torch.ones(100, device="cuda" if options.cuda else "cpu")
        dist.all_reduce(values, group=group if options.timeout < 120 else None)
        assert values[0] == dist.get_world_size()
        held = [each for each in held if each() is not None] + [weakref.ref(values)]
        if step >= 3 and fault and time.monotonic() >= due:
            # If one of Gloo's threads lets go of any tensor while Python shuts down, it aborts.
            del group, values
            while any(each() is not None for each in held) and not options.cuda:
                time.sleep(0.001)
            go_wrong(fault)
        if step >= 3 and options.idle:
            time.sleep(600)


if __name__ == "__main__":
    main()
