"""What JAX runs on here, how much memory it holds, whether the kernels are right on it, and which are fastest."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jaxtyping import PyTree

from sneppx_jax._core.checks import check_range
from sneppx_jax._core.freed_memory import keep_freed_memory
from sneppx_jax._probes import Probe, probes
from sneppx_jax._tuning import calls, catalogue, first_use
from sneppx_kernels.runtime import dispatch, machine
from sneppx_kernels.runtime.kernel import which_backend
from sneppx_kernels.runtime.trials import Trial

__all__ = [
    "Check",
    "KernelReport",
    "Memory",
    "Trial",
    "check_kernels",
    "cuda_available",
    "free",
    "keep_freed_memory",
    "memory",
    "tune",
]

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


def memory(device: "jax.Device | None" = None) -> Memory:
    """The bytes in use on a device, and the most that JAX may take there.

    A CPU has no allocator to ask, so these are the bytes of its live arrays and of the machine's memory.

    Args:
        device: By default the first local one.
    """
    if device is None:
        device = jax.local_devices()[0]
    if not isinstance(device, jax.Device):
        raise TypeError(f"device must be one of jax.local_devices(), got {device!r}")
    if device.platform != "cpu":
        statistics = device.memory_stats() or {}
        return Memory(statistics.get("bytes_in_use", 0), statistics.get("bytes_limit", 0))
    sizes = {}  # By address, because several arrays may share one buffer.
    for array in jax.live_arrays("cpu"):
        for shard in array.addressable_shards:
            if shard.device == device:
                sizes[shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return Memory(sum(sizes.values()), psutil.virtual_memory().total)


def free(tree: PyTree) -> None:
    """Give back the memory of every JAX array in a pytree now. Any later use of one raises.

    Args:
        tree: Any pytree. Leaves that are not JAX arrays are left alone.
    """
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise TypeError("free takes concrete arrays; to reuse memory under jit, pass donate_argnums")
    for x in arrays:
        x.delete()


def tune(
    function: Callable[..., object] | None = None,
    *args: object,
    seconds: float | None = None,
    again: bool = False,
    progress: bool = True,
) -> list[Trial]:
    """Check and time the kernels on this GPU or TPU, and keep the winners for this and later programs.

    A child process does the work, so call this before JAX takes the device: a TPU admits one process. If the child
    cannot open it, this says so and changes nothing. The same call again returns at once, as does any on a CPU.

    Args:
        function: Tune the kernel calls of `function(*args)`, which is only traced. By default, typical calls of every
            kernel are tuned.
        *args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s.
        seconds: No trial starts later than this. By default `SNEPPX_TUNE_SECONDS`, or 60.
        again: Forget the earlier results for these kinds of call, failures included.
        progress: Show a progress bar on standard error.

    Returns:
        All that is stored for the device: each contender's outcome and time on each call.
    """
    if function is not None and not callable(function):
        raise TypeError(f"function must be callable, got {function!r}; pass seconds by name")
    if seconds is None:
        seconds = first_use.allowed_seconds()
    check_range(0, seconds=seconds)
    if machine.accelerator() is None:
        return []
    if function is None:
        program = "typical calls"
        survey: calls.Survey = catalogue.survey
    else:
        found = calls.calls_in(function, *args)
        program = repr([(call.case, call.gradient) for call in found])
        survey = functools.partial(list, found)
    return sorted(first_use.tune_once(program, survey, seconds, again=again, progress=progress))


def check_kernels(run: bool = True) -> Iterator[KernelReport]:
    """For each kernel, the backend that it gets on the default device, and why.

    Args:
        run: Also make one small call on every tuned backend for that device, and compare its values and gradients with
            the XLA definition's.
    """
    platform = dispatch.default_platform()
    for kernel, probe in probes(platform).items():
        default_call = functools.partial(probe.function, backend=None)
        choice = which_backend(default_call, *probe.arrays())[0]
        backends = _tuned_backends(probe.package or kernel, platform) if run else []
        checks = [_check_backend(probe, backend) for backend in backends]
        yield KernelReport(kernel, choice.backend, choice.reason, checks)


def _tuned_backends(package: str, platform: str) -> list[str]:
    """This platform's backends for which the kernel's folder has a module."""
    backends = [backend for backend, its_platform in dispatch.PLATFORMS.items() if its_platform == platform]
    return [backend for backend in backends if importlib.util.find_spec(f"sneppx_kernels.{package}.{backend}")]


def _check_backend(probe: Probe, backend: str) -> Check:
    arrays = probe.arrays()
    tuned = jax.jit(functools.partial(probe.run, backend))
    definition = jax.jit(functools.partial(probe.run, "xla"))
    try:
        which_backend(tuned, *arrays)
    except ValueError as refusal:
        _, _, reason = str(refusal).partition(": ")
        return Check(backend, passed=None, detail=reason.removesuffix(dispatch.ADVICE))
    try:
        actual = jax.device_get(tuned(*arrays))
    except Exception as failure:  # A broken driver or compiler may raise anything, and the rest is still worth a try.
        first_line = f"{type(failure).__name__}: {failure}".splitlines()[0]
        return Check(backend, passed=False, detail=first_line)
    with jax.default_matmul_precision("highest"):
        expected = definition(*arrays)
    # Unlike Python's `max`, NumPy's keeps a NaN, which then fails the check.
    error = np.max([_relative_error(x, y) for x, y in zip(actual, expected, strict=True)])
    return Check(backend, passed=bool(error <= _TOLERANCES[probe.dtype]), detail=f"error {error:.0e}")


def _relative_error(actual: jax.Array, expected: jax.Array) -> float:
    reference = np.asarray(expected, float)
    difference = np.asarray(actual, float) - reference
    return np.abs(difference).max() / np.abs(reference).max()
