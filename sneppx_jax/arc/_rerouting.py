"""Run a traced program with its dense layers on `ops.linear` and its image convolutions on `ops.conv2d`.

An attack spends its time on gradients in the input, and on a CPU those are XLA's slowest convolutions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax import ops
from sneppx_jax._jaxprs import interpret, unchanged

SMALL_PRODUCT = 2**18
"""Multiplications below which a product stays with XLA, so that small problems compile no kernel."""


def evaluate(jaxpr: Any, constants: Sequence[Any], *args: Any) -> list[Any]:
    """`jax.core.eval_jaxpr`, looking into `jit` but not into loops or branches."""
    return interpret(jaxpr, constants, args, _apply)


def _apply(_: int, equation: Any, *operands: Any) -> Sequence[Any]:
    if rule := _rule(equation):
        return [rule(equation, *operands)]
    if _contains(equation):
        return evaluate(equation.params["jaxpr"].jaxpr, equation.params["jaxpr"].consts, *operands)
    return unchanged(equation, *operands)


def _contains(equation: Any) -> bool:
    inner = equation.params["jaxpr"].eqns if equation.primitive.name == "jit" else ()
    return any(_rule(part) or _contains(part) for part in inner)


def _rule(equation: Any) -> Callable[..., Array] | None:
    """What computes this equation on our kernels, if anything does."""
    name, params = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated") or jax.default_backend() != "cpu":
        return None
    x, w, y = arrays = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not all(a.size and a.dtype == jnp.float32 and not any(a.sharding.spec) for a in arrays):
        return None
    if name == "dot_general":
        (inner, _), (batch, _) = params["dimension_numbers"]
        is_layer = w.ndim == 2 and tuple(inner) == (x.ndim - 1,) and not batch
        return _multiply if is_layer and x.size * y.shape[-1] >= SMALL_PRODUCT else None
    plain = x.ndim == 4 and params["feature_group_count"] == params["batch_group_count"] == 1
    if plain and 1 in (max(params["lhs_dilation"]), max(params["window_strides"])):
        return _convolve if min(_geometry(equation)[-2:]) >= 0 else None
    return None


def _transposed(linear: Callable[[Array], Array], shape: Sequence[int], x: Array) -> Array:
    return jax.vjp(linear, jnp.zeros_like(x, shape=shape))[1](x)[0]


def _multiply(equation: Any, x: Array, w: Array) -> Array:
    (_, (inner,)), _ = equation.params["dimension_numbers"]
    return _transposed(lambda y: ops.linear(y, w), equation.outvars[0].aval.shape, x) if inner else ops.linear(x, w)


def _geometry(equation: Any) -> list[int]:
    """The fields of a `ConvGeometry`: of the convolution, or if it dilates its input, of the one that it transposes."""
    params = equation.params
    taps = np.take(equation.invars[1].aval.shape, params["dimension_numbers"].rhs_spec[2:])
    strides, dilation, before = params["window_strides"], params["rhs_dilation"], np.array(params["padding"])[:, 0]
    if max(params["lhs_dilation"]) > 1:
        strides, before = params["lhs_dilation"], (taps - 1) * dilation - before
    return np.concatenate([taps, strides, dilation, before]).tolist()


def _convolve(equation: Any, x: Array, w: Array) -> Array:
    *given, wanted = ((first, *space, second) for first, second, *space in equation.params["dimension_numbers"])
    x, w = map(jnp.transpose, (x, w), given)
    geometry, shape = ops.ConvGeometry(*_geometry(equation)), [equation.outvars[0].aval.shape[axis] for axis in wanted]
    if max(equation.params["lhs_dilation"]) == 1:
        y = ops.conv2d(x, w, None, geometry, *shape[1:3])
    else:
        flipped = w[:, ::-1, ::-1].swapaxes(0, 3)
        y = _transposed(lambda y: ops.conv2d(y, flipped, None, geometry, *x.shape[1:3]), shape, x)
    return y.transpose(np.argsort(wanted))
