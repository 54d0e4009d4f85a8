"""What JAX runs on here, how much memory it holds, and whether the kernels are right on it."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from sneppx_jax._probes import Probe, probes
from sneppx_kernels.runtime import dispatch
from sneppx_kernels.runtime.kernel import which_backend

__all__ = ["Check", "KernelReport", "Memory", "check_kernels", "cuda_available", "free", "memory"]

_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 2e-2}


class Memory(NamedTuple):
    """A device's bytes."""

    used: int
    limit: int


class Check(NamedTuple):
    """How one backend of a kernel compared with the definition."""

    backend: str
    passed: bool | None  # None if the backend cannot run here.
    detail: str


class KernelReport(NamedTuple):
    """The backend that a kernel gets here, why, and how its backends fared."""

    kernel: str
    backend: str  # What `backend=None` takes for a small call.
    reason: str
    checks: list[Check]


def cuda_available() -> bool:
    """Whether JAX runs on an NVIDIA GPU by default."""
    return dispatch.default_platform() == "cuda"


def memory(device: Any = None) -> Memory:
    """The bytes in use on a device, by default the first, and the most that JAX may take there.

    A CPU has no allocator to ask, so these are the bytes of its live arrays and of the machine's memory.
    """
    device = jax.local_devices()[0] if device is None else device
    if not isinstance(device, jax.Device):
        raise TypeError(f"device must be one of jax.local_devices(), got {device!r}")
    if device.platform != "cpu":
        statistics = device.memory_stats() or {}
        return Memory(statistics.get("bytes_in_use", 0), statistics.get("bytes_limit", 0))
    shards = [shard.data for x in jax.live_arrays("cpu") for shard in x.addressable_shards if shard.device == device]
    sizes = {x.unsafe_buffer_pointer(): x.nbytes for x in shards}  # An array and its shards share their buffers.
    return Memory(sum(sizes.values()), psutil.virtual_memory().total)


def free(tree: Any) -> None:
    """Give back the memory of every JAX array in a pytree now. Any later use of one raises."""
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise TypeError("free takes concrete arrays; to reuse memory under jit, pass donate_argnums")
    for x in arrays:
        x.delete()


def check_kernels(run: bool = True) -> Iterator[KernelReport]:
    """For each kernel, the backend that it gets on the default device, and why.

    With `run`, every tuned backend for that device, automatic or not, makes one small call. Its values and gradients
    are compared with the XLA definition's.
    """
    platform = dispatch.default_platform()
    local = [name for name, where in dispatch.PLATFORMS.items() if where == platform and run]
    for kernel, probe in probes(platform).items():
        choice = which_backend(functools.partial(probe.function, backend=None), *probe.arrays())[0]
        backends = [name for name in local if importlib.util.find_spec(f"sneppx_kernels.{kernel}.{name}")]
        yield KernelReport(kernel, choice.backend, choice.reason, [_check(probe, name) for name in backends])


def _check(probe: Probe, backend: str) -> Check:
    arrays = probe.arrays()
    tuned, definition = (jax.jit(functools.partial(probe.run, name)) for name in (backend, "xla"))
    try:
        which_backend(tuned, *arrays)
    except ValueError as refusal:
        return Check(backend, None, str(refusal).partition(": ")[2].removesuffix(dispatch.ADVICE))
    try:
        actual = jax.device_get(tuned(*arrays))
    except Exception as failure:  # A broken driver or compiler may raise anything, and the rest is still worth a try.
        return Check(backend, False, f"{type(failure).__name__}: {failure}".splitlines()[0])
    with jax.default_matmul_precision("highest"):
        pairs = [(np.asarray(x, float), np.asarray(y, float)) for x, y in zip(actual, definition(*arrays), strict=True)]
    error = np.max([abs(x - y).max() / abs(y).max() for x, y in pairs])
    return Check(backend, bool(error <= _TOLERANCES[probe.dtype]), f"error {error:.0e}")
