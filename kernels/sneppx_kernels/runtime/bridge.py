"""Run a compiled task over a batch as an XLA custom call, with no Python and no GIL at run time."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from sneppx_kernels.runtime import abi, arguments, dispatch, handler, host, loader, sharding, target

CORES = loader.CORES

Tree: TypeAlias = Any
"""One value, None, or a plain or named tuple of trees. A task gets it in the same form."""

Arrays = tuple[np.ndarray, ...]
"""The usual form of a task's operands, results or scratch memory."""

Buffer: TypeAlias = Any
"""Scratch memory: a shape and a dtype for `launch`, and an array in the task."""

_registered: dict[str, loader.Slot] = {}
_registering = threading.Lock()


def unsupported(dtype: np.dtype, dtypes: Sequence[str] = ("float32", "bfloat16", "float16")) -> str | None:
    """Why CPU kernels cannot compute on `dtype` here, or None if they can."""
    if os.name != "posix":
        return "CPU kernels need Linux or macOS"
    version = abi.installed_version()
    if version not in abi.KNOWN_VERSIONS:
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
    operands: Tree,
    results: Tree,
    scratch: Tree = (),
    settings: Tree = (),
    variant: object = None,
    updates_last: bool = False,
) -> Tree:
    """Call `task(index, operands, results, scratch, settings)` for every example and index, in parallel.

    The task sees arrays without their batch axes, and is compiled anew for each choice of those that are None.
    Between them, an example's tasks must write every element of its results exactly once.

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
        updates_last: The last result starts as the last operand, in that one's memory, so tasks write only what
            changes. That operand must not be shared.
    """
    trees = operands, results, scratch, settings
    inputs, outputs, spaces, numbers = map(jax.tree.leaves, trees)
    leaves = iter(
        [arguments.array_type(x.dtype, x.ndim - len(batch)) for x in inputs]
        + [arguments.array_type(x.dtype, x.ndim) for x in outputs + spaces]
        + [numba.float64 if isinstance(x, float) else numba.int64 for x in numbers]
    )
    name = _register(task, variant, [arguments.tuple_type(tree, leaves) for tree in trees])

    # The plan's words: the offset and the shape of each scratch array, and then the settings.
    words = []
    scratch_bytes = 0
    for space in spaces:
        words += [scratch_bytes, *space.shape]
        scratch_bytes += math.ceil(space.size * space.dtype.itemsize / host.ALIGNMENT) * host.ALIGNMENT
    words += [_as_word(number) for number in numbers]
    values = _custom_call.bind(
        *inputs,
        name=name,
        batch=batch,
        aliases=((len(inputs) - 1, len(outputs) - 1),) if updates_last else (),
        plan=(len(batch), tasks, cost, scratch_bytes, *words),
        results=tuple(ShapedArray(batch + x.shape, x.dtype) for x in outputs),
    )
    return jax.tree.unflatten(jax.tree.structure(results), values)


def _as_word(number: float) -> int:
    """An integer itself, or the bits of a float."""
    return int(np.float64(number).view(np.int64)) if isinstance(number, float) else int(number)


def _register(task: Callable[..., None], variant: object, kinds: Sequence[numba.types.Type]) -> str:
    """Give XLA a handler for `task` at these argument types, and return its name."""
    kernel = task.__module__.removeprefix("sneppx_kernels.").partition(".")[0]
    digest = hashlib.sha256(f"{task.__module__}.{task.__qualname__}{variant}{kinds}".encode()).hexdigest()[:8]
    name = f"sneppx_{kernel}_{task.__name__.strip('_')}_{digest}"
    with _registering:
        if name not in _registered:
            slot = loader.load_task(name, arguments.entry_point(task, kinds), task)
            address = handler.handler_for(slot)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
            _registered[name] = slot
    return name


def _lower(
    ctx: mlir.LoweringRuleContext,
    *values: mlir.ir.Value,
    name: str,
    batch: tuple[int, ...],
    aliases: tuple[tuple[int, int], ...],
    plan: tuple[int, ...],
    **_: object,
) -> Sequence[object]:
    if sharding.has_several_devices(ctx):
        # If one device waited for its task, another might wait in a collective, where XLA soon ends the process.
        loader.finish_builds()
    attributes = {}
    if math.prod(batch) > 1 and sharding.is_partitioned(ctx):
        # XLA cuts every operand along the batch, so a shared one needs a copy for each device.
        def cuttable(shape: tuple[int, ...]) -> tuple[int, ...]:
            copies = [min(size, sharding.device_count(ctx)) for size in batch]
            sizes = map(max, shape, copies)
            return *sizes, *shape[len(batch) :]

        def spread(*operands: Array) -> list[Array]:
            return [jnp.broadcast_to(x, cuttable(x.shape)) for x in operands]

        avals = [x.update(shape=cuttable(x.shape)) for x in sharding.shaped(ctx.avals_in)]
        values = tuple(mlir.lower_fun(spread)(ctx.replace(avals_out=avals), *values))
        ctx = ctx.replace(avals_in=avals)
        attributes = sharding.batch_attributes(ctx, len(batch))
    rule = jax.ffi.ffi_lowering(name, operand_output_aliases=dict(aliases) or None, extra_attributes=attributes)
    return rule(ctx, *values, plan=np.array(plan, np.int64))


_custom_call = Primitive("sneppx_custom_call")
_custom_call.multiple_results = True
_custom_call.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_custom_call, cast(mlir.LoweringRule, _lower), platform="cpu")
