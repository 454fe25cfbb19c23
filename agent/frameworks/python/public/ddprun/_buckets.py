"""Has DistributedDataParallel add up gradients after a resume just as it did before.

After its first step, DDP regroups its buckets by the order in which gradients came. A number's
place in its bucket decides the order in which three or more ranks' values are added, and so the
rounding. A resumed rank therefore first makes a pass with gradients of zero, in the recorded order.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any


class BucketOrder:
    """`order` is that of an earlier attempt. Call `settle` once a step has been made."""

    def __init__(self, modules: Iterable[Any], order: list[int] | None = None) -> None:
        self._parameters = [each for module in modules for each in module.parameters()]
        self._order = dict.fromkeys(order or [])
        self._hooks: list[Any] = []
        self._original: Any = None
        if order:
            self._rehearse_at_first_use()
            return
        for index, each in enumerate(self._parameters):
            if each.requires_grad and type(each) is sys.modules["torch"].nn.Parameter:
                self._hooks.append(each.register_post_accumulate_grad_hook(self._noter(index)))

    def _noter(self, index: int) -> Any:
        def note(_: object) -> None:
            self._order[index] = None

        return note

    @property
    def order(self) -> list[int]:
        return list(self._order)

    def settle(self) -> None:
        while self._order and self._hooks:
            self._hooks.pop().remove()
        if self._original:
            _ddp_class()._pre_forward, self._original = self._original, None

    def _rehearse_at_first_use(self) -> None:
        """The program may wrap its model later, and need not show the wrapper to ddprun."""
        torch, seen = sys.modules["torch"], set()
        original = self._original = getattr(_ddp_class(), "_pre_forward", None)

        def pre_forward(ddp: Any, *inputs: Any, **options: Any) -> Any:
            is_trained = any(each.requires_grad for each in ddp.module.parameters())
            if torch.is_grad_enabled() and is_trained and id(ddp) not in seen:
                seen.add(id(ddp))
                self._rehearse(ddp)
            return original(ddp, *inputs, **options)  # type: ignore[misc]

        if original:
            is_compiled = "torch._dynamo" in sys.modules
            _ddp_class()._pre_forward = (
                torch.compiler.disable(pre_forward) if is_compiled else pre_forward
            )

    def _rehearse(self, ddp: Any) -> None:
        trained = {id(each) for each in ddp.module.parameters() if each.requires_grad}
        ordered = [
            self._parameters[at] for at in self._order if id(self._parameters[at]) in trained
        ]
        # Without regrouping there is no need, and hooks of the program's might take a step.
        if (
            ddp.find_unused_parameters
            or ddp._has_rebuilt_buckets
            or {id(each) for each in ordered} != trained
            or any(each._post_accumulate_grad_hooks for each in ordered)
            or any(hasattr(each, "_in_backward_optimizers") for each in ordered)
            or any(getattr(module, "sparse", False) is True for module in ddp.module.modules())
        ):
            return
        gradients = [each.grad for each in ordered]
        syncs, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True
        syncs_buffers = ddp.require_forward_param_sync
        for each in ordered:
            each.grad = None
        self._original(ddp, None)
        # Autograd takes the term that was made last first.
        terms = [(each * 0).sum().real.float().cpu() for each in reversed(ordered)]
        ddp._post_forward(sys.modules["torch"].stack(terms).sum()).backward()
        ddp.require_backward_grad_sync, ddp.require_forward_param_sync = syncs, syncs_buffers
        for each, gradient in zip(ordered, gradients):
            each.grad = gradient


def _ddp_class() -> Any:
    return sys.modules["torch"].nn.parallel.DistributedDataParallel
