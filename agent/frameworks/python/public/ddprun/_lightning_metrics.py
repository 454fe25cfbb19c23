"""An epoch's metrics so far. Lightning's checkpoints lack them, yet schedulers and callbacks act
on them when the epoch ends."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

_OF_CONNECTOR = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_current_fx",
    "_first_loop_iter",
)
_OF_RESULT = ("has_reset", "_forward_cache")


def _metrics_in(module: Any) -> dict[str, Any]:
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return {name: each for name, each in module.named_modules() if isinstance(each, kind)}


def _state_of(metric: Any, *more: str) -> dict[str, Any]:
    names = (*metric._defaults, "_update_count", "_computed", *more)
    return {name: getattr(metric, name) for name in names}


def _set(target: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(target, name, value)


def save(trainer: Any) -> dict[str, Any]:
    results = {}
    for key, each in trainer.fit_loop.epoch_loop._results.items():
        # Its function is the strategy's, and would bring the whole trainer along.
        sync = dataclasses.replace(each.meta.sync, fn=None, _group=None)
        meta = dataclasses.replace(each.meta, _sync=sync)
        if each.meta.sync.group is None:
            results[key] = (meta, each.is_tensor, _state_of(each, *_OF_RESULT))
    metrics = _metrics_in(trainer.lightning_module)
    return {
        "connector": {name: getattr(trainer._logger_connector, name) for name in _OF_CONNECTOR},
        "modules": {name: _state_of(each) for name, each in metrics.items()},
        "results": results,
    }


def load(trainer: Any, saved: dict[str, Any]) -> None:
    _set(trainer._logger_connector, saved["connector"])
    metrics = _metrics_in(trainer.lightning_module)
    for name in metrics.keys() & saved["modules"].keys():
        _set(metrics[name], saved["modules"][name])
    results = trainer.fit_loop.epoch_loop._results
    kind = sys.modules[type(results).__module__]._ResultMetric
    for key, (meta, is_tensor, state) in saved["results"].items():
        if is_tensor or meta.metric_attribute in metrics:
            meta.sync = dataclasses.replace(meta.sync, fn=trainer.strategy.reduce)
            results[key] = result = kind(meta, is_tensor)
            _set(result, state if is_tensor else state | {"value": metrics[meta.metric_attribute]})
