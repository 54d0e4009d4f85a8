"""Gaussian noise from the operating system, which no JAX transformation may reuse.

JAX takes a callback for a function of its operands, so `vmap`, loops and XLA would share one draw between equal
calls, and subtracting two results would remove it. Hence a primitive, with a rule against each of them.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import batching, mlir, partial_eval
from scipy.special import ndtri

AxisData: TypeAlias = Any
PartialTrace: TypeAlias = Any
PartialTracer: TypeAlias = Any
"""What JAX passes to the rules of a primitive. It does not export these types."""

_UNDER_DERIVATIVE = (
    "this derivative would reuse privacy noise: add it after taking the gradient, or pass each call a new secret key"
)


def secret_normal(like: Array) -> Array:
    """Standard normal numbers in the shape and dtype of `like`, new for each run, loop step, `vmap` lane and device."""
    like = jax.lax.stop_gradient(like)
    # Inside `shard_map`, the noise must not pass for a value that is the same on every device.
    varying = jax.lax.pcast(like, replicated_axes(like), to="varying")
    return _secret_normal.bind(varying)


def replicated_axes(x: Array) -> tuple[str, ...]:
    """The axes of the surrounding `shard_map` along which `x` is known to be the same on every device."""

    def varies(value: Array, axis: str) -> bool:
        return axis in jax.typeof(value).manual_axis_type.varying

    # With `check_vma=False` nothing is marked as varying, not even a device's index, and so nothing is known.
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    checked_axes = [axis for axis in manual_axes if varies(jax.lax.axis_index(axis), axis)]
    return tuple(axis for axis in checked_axes if not varies(x, axis))


def _draw(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Standard normal numbers, each from 52 random bits through the inverse of the distribution function."""
    words = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64)
    uniform = ((words >> np.uint64(12)) + 0.5) / 2**52
    return ndtri(uniform).astype(dtype).reshape(shape)


def _call_host(like: Array) -> Array:
    """XLA neither merges calls that have side effects nor moves them out of loops."""
    draw = functools.partial(_draw, like.shape, like.dtype)
    return io_callback(draw, jax.ShapeDtypeStruct(like.shape, like.dtype))


def _batch(axis: AxisData, operands: Sequence[Array], batch_axes: Sequence[int | None]) -> tuple[Array, int]:
    """Each lane draws for itself, even if all have the same operand."""
    (like,) = operands
    (batch_axis,) = batch_axes
    if batch_axis is None:
        return _secret_normal.bind(jnp.broadcast_to(like, (axis.size, *like.shape))), 0
    return _secret_normal.bind(like), batch_axis


def _refuse_hoisting(trace: PartialTrace, like: PartialTracer) -> PartialTracer:
    """Differentiating a `scan` moves whatever has constant operands out of it, side effects or not."""
    if like.is_known():
        raise ValueError(_UNDER_DERIVATIVE)
    return trace.default_process_primitive(_secret_normal, [like], {})


def _never_rematerialize(
    policy: Callable[..., object], unknown: Sequence[bool], instantiated: Sequence[bool], equation: core.JaxprEqn
) -> tuple[core.JaxprEqn, None, list[bool], list[bool], list[core.Var]]:
    """`jax.checkpoint` must save the noise for the backward pass, which would otherwise draw its own."""
    if any(unknown):
        raise ValueError(_UNDER_DERIVATIVE)
    in_forward_pass = equation
    in_backward_pass = None
    result_is_unknown = [False]
    result_is_recomputed = [False]
    saved_operands: list[core.Var] = []
    return in_forward_pass, in_backward_pass, result_is_unknown, result_is_recomputed, saved_operands


_secret_normal = core.Primitive("secret_normal")
_secret_normal.def_abstract_eval(lambda like: like.update(weak_type=False))
_secret_normal.def_impl(jax.jit(_secret_normal.bind))
mlir.register_lowering(_secret_normal, mlir.lower_fun(_call_host, multiple_results=False), cacheable=False)
batching.fancy_primitive_batchers[_secret_normal] = _batch
partial_eval.custom_partial_eval_rules[_secret_normal] = _refuse_hoisting
partial_eval.partial_eval_jaxpr_custom_rules[_secret_normal] = _never_rematerialize
