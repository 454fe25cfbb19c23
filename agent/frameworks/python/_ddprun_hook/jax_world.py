"""Makes a bare jax.distributed.initialize() join the job, and lets a JAX worker end when it should.

JAX reads a rank only from Open MPI's or Slurm's variables, which would mislead other libraries.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import itertools
import os
import signal
import socket
import threading

from . import Harmless

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .link import Link

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_OWN_CHOICE_OF_GPUS = (
    "JAX_LOCAL_DEVICE_IDS",
    "JAX_CUDA_VISIBLE_DEVICES",
    "JAX_ROCM_VISIBLE_DEVICES",
)
_SIGACTION_BYTES = 256  # more than any platform's


def install(distributed: Any, link: Link, given: dict[str, str]) -> None:
    _fill_in_arguments(distributed.State, link, given)
    with Harmless():
        _skip_barrier_after_failure(distributed.State, link)
    with Harmless():
        _keep_sigterm(distributed.State, link)
    with Harmless():
        _give_gloo_an_interface(getattr(distributed, "_jax", None) or distributed.xla_extension)


def _fill_in_arguments(state: Any, link: Link, given: dict[str, str]) -> None:
    real = state.initialize
    signature = inspect.signature(real)
    place = {"num_processes": int(given["WORLD_SIZE"]), "process_id": int(given["RANK"])}
    calls = itertools.count()

    @functools.wraps(real)
    def initialize(*arguments: Any, **options: Any) -> Any:
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        values = bound.arguments
        has_own_layout = any(values[name] not in (None, place[name]) for name in place)
        if has_own_layout or values.get("cluster_detection_method") or not link.is_own_process():
            return real(*arguments, **options)
        if values["process_id"] is None and values["local_device_ids"] is None:
            values["local_device_ids"] = _own_gpu(given)
        values.update(place)
        # JAX would otherwise ask Slurm's variables, Kubernetes or a cloud for what is left open.
        if "cluster_detection_method" in values:
            values["cluster_detection_method"] = "deactivate"
        if values["coordinator_address"] or os.environ.get("JAX_COORDINATOR_ADDRESS"):
            return real(*bound.args, **bound.kwargs)
        host = given["MASTER_ADDR"]
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as reserved:
            key = f"jax/{next(calls)}"
            port = _agree_on_port(link, reserved, key, values)
            address = values["coordinator_address"] = (
                f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            )
            is_unbound = values.get("coordinator_bind_address", "") is None
            if (
                host == "127.0.0.1"
                and is_unbound
                and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ
            ):
                values["coordinator_bind_address"] = address
            return real(*bound.args, **bound.kwargs)

    state.initialize = initialize


def _agree_on_port(link: Link, reserved: socket.socket, key: str, values: dict[str, Any]) -> str:
    if chosen := os.environ.get("JAX_COORDINATOR_PORT"):
        return chosen
    if values["process_id"] == 0:
        # While this is bound the kernel gives the port to nobody else, but JAX can listen on it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("", 0))
        link.post(key, port := str(reserved.getsockname()[1]))
        return port

    if posted := _wait_for_rank_0(link, key, values.get("initialization_timeout", 300)):
        return posted
    raise RuntimeError("rank 0 has not called jax.distributed.initialize()")


def _wait_for_rank_0(link: Link, key: str, timeout: float) -> str | None:
    link.call = "jax.distributed.initialize"
    try:
        return link.look_up(0, key, timeout)
    finally:
        link.call = ""


def _own_gpu(given: dict[str, str]) -> list[int] | None:
    """A node's only worker takes every GPU, as is usual with JAX."""
    has_chosen = any(os.environ.get(name) != given.get(name) for name in _VISIBILITY) or any(
        name in os.environ for name in _OWN_CHOICE_OF_GPUS
    )
    if has_chosen or "DDPRUN_GPU_INDEX" not in given or given["LOCAL_WORLD_SIZE"] == "1":
        return None
    return [int(given["DDPRUN_GPU_INDEX"])]


def _skip_barrier_after_failure(state: Any, link: Link) -> None:
    """JAX's exit handler waits five minutes for all other ranks, also in one that has failed."""
    real = state.shutdown

    @functools.wraps(real)
    def shutdown(self: Any) -> None:
        # The exit handler comes here again, should the program catch the error after all.
        if link.is_own_process() and link.is_unwinding():
            return
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting and self.client is not None and link.is_own_process():
            if link.failure_code():
                # Their destructors would wait too.
                for each in (self.client, self.service, self.preemption_sync_manager):
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
                return
            link.tell_leaving()
        real(self)

    state.shutdown = shutdown
    link.watch_every_exit()


class _Sigterm:
    """SIGTERM's action at one moment. Python's own table does not show a library's."""

    def __init__(self) -> None:
        self._action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        ctypes.CDLL(None).sigaction(signal.SIGTERM, None, self._action)
        self._handler = ctypes.c_void_p.from_buffer(self._action).value

    def is_current(self) -> bool:
        return _Sigterm()._handler == self._handler

    def restore(self) -> None:
        ctypes.CDLL(None).sigaction(signal.SIGTERM, self._action, None)


class _PreemptionManager:
    """Stands in for JAX's, and gives it SIGTERM once the program asks about preemption."""

    def __init__(self, real: Any, before: _Sigterm) -> None:
        self._real, self._before, self._jaxs = real, before, _Sigterm()
        before.restore()

    def reached_sync_point(self, step: int) -> Any:
        if self._before.is_current():
            self._jaxs.restore()
        return self._real.reached_sync_point(step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _keep_sigterm(state: Any, link: Link) -> None:
    """JAX takes SIGTERM for a notice of preemption, and goes on, even if nobody asks for those."""
    real = state.initialize_preemption_sync_manager

    @functools.wraps(real)
    def initialize_preemption_sync_manager(self: Any) -> None:
        before = _Sigterm()
        real(self)
        if not before.is_current():
            link.swallows_sigterm = _Sigterm().is_current
            self.preemption_sync_manager = _PreemptionManager(self.preemption_sync_manager, before)

    state.initialize_preemption_sync_manager = initialize_preemption_sync_manager


def _give_gloo_an_interface(native: Any) -> None:
    """JAX's Gloo goes by the host's name, which often leads to a loopback address."""
    real = native.make_gloo_tcp_collectives

    def make_gloo_tcp_collectives(*arguments: Any, **options: Any) -> Any:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        if interface and len(arguments) < 2 and "hostname" not in options:
            options.setdefault("interface", interface)
        return real(*arguments, **options)

    native.make_gloo_tcp_collectives = make_gloo_tcp_collectives
