"""The objects that a program has given to ddprun.State."""

from __future__ import annotations

import sys
from typing import Any

from . import _generators
from ._layout import Layout, is_sharded, is_tensor
from ._restoring import Misfit

# Beyond this, the optimiser steps out of sight, as in a CUDA graph.
_LONGEST_ACCUMULATION = 256


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _unwrapped(value: Any) -> Any:
    """So that a snapshot has the model's own names, whatever runs it."""
    while True:
        if _is_a(value, "torch.nn.parallel", "DistributedDataParallel"):
            value = value.module
        elif _is_a(value, "torch._dynamo.eval_frame", "OptimizedModule"):
            value = value._orig_mod
        else:
            return value


class _LocalTensors:
    """For the first FSDP, whose state_dict is a collective."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        named = [*self._module.named_parameters(), *self._module.named_buffers()]
        return {name: each.data for name, each in named}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for name, each in self.state_dict().items():
            each.copy_(stored[name])


class _LocalOptimizer:
    """For ZeroRedundancyOptimizer, likewise. Schedulers set the outer groups."""

    def __init__(self, outer: Any) -> None:
        self._outer = outer

    def state_dict(self) -> dict[str, Any]:
        self._outer._sync_param_groups(self._outer.param_groups, self._outer.optim.param_groups)
        return dict(self._outer.optim.state_dict())

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._outer.optim.load_state_dict(stored)
        self._outer._sync_param_groups(self._outer.optim.param_groups, self._outer.param_groups)


def _local_view(value: Any) -> Any:
    if _is_a(value, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return _LocalOptimizer(value)
    if _is_a(value, "torch.nn", "Module") and any(
        _is_a(each, "torch.distributed.fsdp", "FullyShardedDataParallel")
        for each in value.modules()
    ):
        return _LocalTensors(value)
    return value


def check_model(name: str, module: Any, live: dict[str, Any], stored: dict[str, Any]) -> None:
    """Buffers are left to load_state_dict, which may resize them."""
    parameters = dict(module.named_parameters(remove_duplicate=False)).keys() & live.keys()
    if only_one := sorted((parameters - stored.keys()) | (stored.keys() - live.keys())):
        has = "lacks" if only_one[0] in live else "has"
        raise Misfit(f"it is of another model, and {has} {name}.{only_one[0]}")
    for key in sorted(parameters):
        is_lazy = _is_a(live[key], "torch.nn.parameter", "UninitializedTensorMixin")
        if is_tensor(live[key]) and not is_lazy and live[key].shape != stored[key].shape:
            raise Misfit(
                f"it is of another model: {name}.{key} is {list(stored[key].shape)} there, "
                f"and {list(live[key].shape)} here"
            )


class Objects:
    def __init__(self, given: dict[str, Any]) -> None:
        self._generators = sorted(name for name in given if _generators.is_generator(given[name]))
        _generators.given[:] = [given[name] for name in self._generators]
        self._given = {
            name: _unwrapped(each) for name, each in given.items() if name not in self._generators
        }
        self._views = {name: _local_view(each) for name, each in self._given.items()}
        self.modules = [each for each in self._given.values() if _is_a(each, "torch.nn", "Module")]
        self._optimizers = [
            view._outer.optim if isinstance(view, _LocalOptimizer) else view
            for view in self._views.values()
            if isinstance(view, _LocalOptimizer) or _is_a(view, "torch.optim", "Optimizer")
        ]
        self._stepping: set[str] = set()  # the optimisers that have stepped since the last commit
        self._stepped: set[str] = set()  # and those in the step that it ended
        self._since_step = 0  # commits in which no optimiser was seen to step
        self.steps_seen = 0  # commits in which one was
        for name, each in self._given.items():
            # Some libraries' wrappers derive from Optimizer without being one.
            inner = getattr(each, "optimizer", None) or getattr(each, "optim", each)
            if _groups_of(each) and hasattr(inner, "_optimizer_step_post_hooks"):
                inner.register_step_post_hook(lambda *_, name=name: self._stepping.add(name))

    def end_step(self) -> None:
        self._stepped, self._stepping = self._stepping, set()
        self._since_step = 0 if self._stepped else self._since_step + 1
        self.steps_seen += bool(self._stepped)

    def module_names(self) -> list[str]:
        return [name for name, each in self._views.items() if _is_a(each, "torch.nn", "Module")]

    def _parameters(self, name: str) -> list[Any]:
        return [each for group in _groups_of(self._given[name]) for each in group["params"]]

    def tree(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._views.items()}

    def _kinds(self) -> dict[str, str]:
        """An optimiser would take another's state without a word."""
        return {
            name: f"{name} ({type(each).__name__})" if _groups_of(each) else name
            for name, each in self._given.items()
        } | {name: f"{name} (a generator)" for name in self._generators}

    def lay_out(self, own: dict[str, Any]) -> Layout | None:
        """None in the midst of an accumulation: FSDP hides its sums, and scripts count batches.

        An optimiser that steps more rarely than another has its gradients saved.
        """
        stepped = self._stepped | self._stepping
        waiting = {name: self._parameters(name) for name in self._given.keys() - stepped}
        parameters = [each for group in waiting.values() for each in group]
        is_hidden = any(map(is_sharded, parameters)) or self._has_local(_LocalTensors)
        is_accumulating = not stepped and self._since_step <= _LONGEST_ACCUMULATION
        if parameters and (is_hidden or (is_accumulating and _has_gradients(parameters))):
            return None
        gradients = {name: tuple(each.grad for each in waiting[name]) for name in sorted(waiting)}
        own |= {"kinds": self._kinds(), "gradients": tuple(gradients.items())}
        return Layout(self.tree() | {"ddprun": own}, self.modules, self._optimizers)

    def _has_local(self, *kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in self._views.values())

    def load(self, live: dict[str, Any], stored: dict[str, Any], is_resized: bool) -> None:
        """Raises Misfit before it has loaded anything."""
        theirs, ours = sorted(stored["ddprun"]["kinds"].values()), sorted(self._kinds().values())
        if theirs != ours:
            raise Misfit(f"it holds {', '.join(theirs)}, but State was given {', '.join(ours)}")
        if is_resized and self._has_local(_LocalTensors, _LocalOptimizer):
            raise Misfit("only DTensors can be sharded anew, so it needs as many ranks as before")
        for name, each in self._given.items():
            if _is_a(each, "torch.nn", "Module"):
                check_model(name, each, live[name], stored[name])
            elif _groups_of(each) and _sizes(live[name]) != _sizes(stored[name]):
                raise Misfit(f"its {name} has other groups of parameters")
        for name, each in self._views.items():
            each.load_state_dict(stored[name])
        for name, gradients in stored["ddprun"]["gradients"]:
            for each, gradient in zip(self._parameters(name), gradients):
                each.grad = None if gradient is None else gradient.to(each.device)


def _groups_of(value: Any) -> list[dict[str, Any]]:
    return list(value.param_groups) if _is_a(value, "torch.optim", "Optimizer") else []


def _sizes(optimizer_state: dict[str, Any]) -> list[int]:
    return [len(group["params"]) for group in optimizer_state.get("param_groups", [])]


def _has_gradients(parameters: list[Any]) -> bool:
    return any(each.grad is not None for each in parameters)
