"""What `ddprun top` and `ddprun profile` show of a worker, as JSON."""

from __future__ import annotations

import json
import sys
import time

from .describe import valid_in_json


def fields_of_pulse(call: str) -> list[str]:
    phases = list(getattr(sys.modules.get("ddprun"), "_open", ()))
    doing = ": ".join(filter(None, [phases[-1][0][:100] if phases else "", call]))
    fields = [f'"doing": {json.dumps(valid_in_json(doing))}']
    steps = sys.modules.get(f"{__package__}.steps")
    if steps and (seconds := steps.step_time()):
        fields.append(f'"step_time": {int(seconds * 1e6)}')
    return fields


def recent_collectives() -> str:
    from . import recorder
    from .groups import all_groups

    names = sorted({group.recorder for group in all_groups()})
    operations = [each for name in names for each in recorder.Record(name).operations]
    now = time.time_ns()
    calls = [
        {"name": each.name, "age": max(0, now - each.entry.get("time_created_ns", 0)) // 1000}
        for each in operations[-4000:]
        if each.entry.get("time_created_ns")
    ]
    return json.dumps({"calls": calls})
