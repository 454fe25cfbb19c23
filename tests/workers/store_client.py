"""Sends the same random operations to the launcher's store and to PyTorch's, and compares them."""

import collections
import datetime
import os
import random
import threading

import torch.distributed as dist

PATIENCE = datetime.timedelta(seconds=60)


def connect(port):
    return dist.TCPStore("127.0.0.1", port, is_master=False, timeout=PATIENCE)


def operations(dice, present):
    """Each is a method's name and its arguments. None of them waits."""
    key, other = dice.sample("abcd", 2)
    value = dice.choice(["", "x", "y", "long" * 50_000])
    yield from [("set", key, value), ("append", key, value or "z"), ("delete_key", key)]
    yield from [("compare_set", key, dice.choice(["", "x"]), "y"), ("num_keys",), ("list_keys",)]
    yield from [("check", [key, other]), ("multi_set", [key, other], [value, "x"])]
    yield from [("add", "count" + key, dice.randint(-(2**40), 2**40))]
    yield from [
        ("queue_push", "queue", value),
        ("queue_len", "queue"),
        ("queue_pop", "queue", False),
    ]
    if present(key) and present(other):
        yield from [("get", key), ("multi_get", [key, other]), ("wait", [key, other])]


def outcome(store, name, *arguments):
    try:
        result = getattr(store, name)(*arguments)
    except RuntimeError as error:
        return type(error)
    return sorted(result) if name == "list_keys" else result


def compare(ours, theirs):
    dice = random.Random(1)
    done = collections.Counter()
    for _ in range(3000):
        operation = dice.choice(list(operations(dice, lambda key: theirs.check([key]))))
        if hasattr(theirs, operation[0]):
            assert outcome(ours, *operation) == outcome(theirs, *operation), operation[:2]
            done[operation[0]] += 1
    print("compared", *sorted(done))


def wait_across_clients(first, second):
    brief = datetime.timedelta(milliseconds=50)
    assert issubclass(outcome(first, "wait", ["never"], brief), RuntimeError)
    setter = threading.Timer(0.05, second.set, ["late", "value"])
    setter.start()
    assert first.get("late") == b"value"
    setter.join()
    if hasattr(first, "barrier"):
        partner = threading.Thread(target=second.barrier, args=("gate", 2, PATIENCE))
        partner.start()
        first.barrier("gate", 2, PATIENCE)
        partner.join()
    print("waits work")


port = int(os.environ["MASTER_PORT"])
server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
compare(connect(port), connect(server.port))
wait_across_clients(connect(port), connect(port))
