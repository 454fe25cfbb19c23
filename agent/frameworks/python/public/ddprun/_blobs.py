"""One value as torch.distributed.checkpoint stores it: the bytes of a torch.save.

This is torch.save's older format. A tensor's data comes last in it and has no checksum, so a
snapshot is a fixed header and one copy.
"""

from __future__ import annotations

import collections
import functools
import io
import math
import pickle
import sys
from typing import Any

_OPENING = b"".join(
    pickle.dumps(each, 2)
    for each in (
        0x1950A86A20F9469CFC6C,
        1001,
        {
            "protocol_version": 1001,
            "little_endian": sys.byteorder == "little",
            "type_sizes": {"short": 2, "int": 4, "long": 4},
        },
    )
)


def of_value(value: object) -> bytes:
    return _OPENING + pickle.dumps(value, 2) + pickle.dumps([], 2)


@functools.lru_cache(maxsize=4096)
def tensor_header(dtype: Any, shape: tuple[int, ...], size: int) -> bytes:
    """What precedes the `size` bytes of a contiguous tensor."""
    torch = sys.modules["torch"]
    storage = object()
    strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))

    class Tensor:
        def __reduce__(self) -> tuple[Any, ...]:
            hooks: object = collections.OrderedDict()
            return torch._utils._rebuild_tensor_v3, (
                storage,
                0,
                shape,
                strides,
                False,
                hooks,
                dtype,
            )

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if value is storage:
                return ("storage", torch.ByteStorage, "0", "cpu", size, None)
            return None

    file = io.BytesIO()
    Pickler(file, 2).dump(Tensor())
    return _OPENING + file.getvalue() + pickle.dumps(["0"], 2) + size.to_bytes(8, "little")
