"""Run a compiled task over a batch as an XLA custom call, with no Python and no GIL at run time."""

import functools
import hashlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from sneppx_kernels.runtime import abi, arguments, cache, dispatch, handler, sharding, target

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_registered: set[str] = set()
_registering = threading.Lock()


def unsupported(dtype: np.dtype, dtypes: Sequence[str] = ("float32", "bfloat16", "float16")) -> str | None:
    """Why CPU kernels cannot compute on `dtype` here, or None if they can."""
    if os.name != "posix":
        return "CPU kernels need Linux or macOS"
    if (version := abi.installed_version()) not in abi.KNOWN_VERSIONS:
        return f"this JAX has XLA FFI version {version}, and the known ones are {abi.KNOWN_VERSIONS}"
    if numba.config.DISABLE_JIT or numba.config.BOUNDSCHECK or numba.config.OPT < 3:
        return "NUMBA_DISABLE_JIT, NUMBA_BOUNDSCHECK or NUMBA_OPT is set for debugging"
    if dtype.name == "float16" and not target.CONVERTS_FLOAT16:
        return "this processor has no float16 conversions"
    return dispatch.wrong_dtype(dtype, dtypes)


def floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.float32)


def ints(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.int32)


def launch(
    task: Callable[..., None],
    *,
    batch: tuple[int, ...],
    tasks: int,
    cost: int,
    operands: Any,
    results: Any,
    scratch: Any = (),
    settings: Any = (),
    variant: object = None,
) -> Any:
    """Call `task(index, operands, results, scratch, settings)` for every example and index, in parallel.

    Each of the four is one value or nested, possibly named, tuples. The task sees arrays without their
    batch axes. Between them, an example's tasks must write every element of its results exactly once.

    Args:
        task: A `target.compiled` function.
        batch: The leading axes of the results. An operand has the same ones, or 1 where it is shared.
        tasks: Tasks for each example.
        cost: Roughly, the floating-point operations for each example; small calls stay on one thread.
        operands: JAX arrays.
        results: The shapes and dtypes of one example's results.
        scratch: The shapes and dtypes of a thread's own, uninitialised memory.
        settings: Python ints, bools and floats, which, like shapes, can change without recompiling the task.
        variant: Tells apart, by its `str`, the tasks that one factory makes under one name.
    """
    trees = operands, results, scratch, settings
    inputs, outputs, spaces, numbers = map(jax.tree.leaves, trees)
    leaves = iter(
        [arguments.array_type(x.dtype, x.ndim - len(batch)) for x in inputs]
        + [arguments.array_type(x.dtype, x.ndim) for x in outputs + spaces]
        + [numba.float64 if isinstance(x, float) else numba.int64 for x in numbers]
    )
    name = _register(task, variant, [arguments.tuple_type(tree, leaves) for tree in trees])

    words, scratch_bytes = [], 0
    for space in spaces:
        words += [scratch_bytes, *space.shape]
        scratch_bytes += math.ceil(space.size * space.dtype.itemsize / handler.ALIGNMENT) * handler.ALIGNMENT
    words += [int(np.float64(x).view(np.int64)) if isinstance(x, float) else int(x) for x in numbers]
    values = _custom_call.bind(
        *inputs,
        name=name,
        batch=batch,
        plan=(len(batch), tasks, cost, scratch_bytes, *words),
        results=tuple(ShapedArray(batch + x.shape, x.dtype) for x in outputs),
    )
    return jax.tree.unflatten(jax.tree.structure(results), values)


@functools.cache
def _shared_code() -> tuple[bytes, int]:
    return cache.object_code("handler", handler.handler), cache.link(cache.object_code("helper", handler.helper))


def _register(task: Callable[..., None], variant: object, kinds: Sequence[numba.types.Type]) -> str:
    """Give XLA a handler for `task` at these argument types, and return its name."""
    kernel = task.__module__.removeprefix("sneppx_kernels.").partition(".")[0]
    digest = hashlib.sha256(f"{task.__module__}.{task.__qualname__}{variant}{kinds}".encode()).hexdigest()[:8]
    name = f"sneppx_{kernel}_{task.__name__.strip('_')}_{digest}"
    with _registering:
        if name not in _registered:
            handler_code, helper = _shared_code()
            body = cache.link(cache.object_code(name, arguments.entry_point(task, kinds), task))
            address = cache.link(handler_code, sneppx_task=body, sneppx_helper=helper)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
            _registered.add(name)
    return name


def _lower(ctx: Any, *values: Any, name: str, batch: tuple[int, ...], plan: tuple[int, ...], **_: Any) -> Any:
    attributes = {}
    if math.prod(batch) > 1 and sharding.is_partitioned(ctx):
        # XLA cuts every operand along the batch, so a shared one needs a copy for each device.
        def cuttable(shape: tuple[int, ...]) -> tuple[int, ...]:
            sizes = (max(own, min(size, sharding.device_count(ctx))) for own, size in zip(shape, batch, strict=False))
            return *sizes, *shape[len(batch) :]

        def spread(*operands: Array) -> list[Array]:
            return [jnp.broadcast_to(x, cuttable(x.shape)) for x in operands]

        avals = [x.update(shape=cuttable(x.shape)) for x in ctx.avals_in]
        values = tuple(mlir.lower_fun(spread)(ctx.replace(avals_out=avals), *values))
        ctx = ctx.replace(avals_in=avals)
        attributes = sharding.batch_attributes(ctx, len(batch))
    rule = jax.ffi.ffi_lowering(name, extra_attributes=attributes)
    return rule(ctx, *values, plan=np.array(plan, np.int64))


_custom_call = Primitive("sneppx_custom_call")
_custom_call.multiple_results = True
_custom_call.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_custom_call, _lower, platform="cpu")
