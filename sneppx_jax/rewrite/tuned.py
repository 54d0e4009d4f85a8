"""Replace a program's dense layers by `ops.linear`, and its image convolutions by `ops.conv2d`.

The backward pass of each is recognised too. Gradients in the input are XLA's slowest convolutions on a CPU.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from sneppx_jax import ops
from sneppx_jax.rewrite.control_flow import Key, can_rebuild
from sneppx_jax.rewrite.evaluation import Plan, Replacement
from sneppx_jax.rewrite.programs import Program, channels_last, is_kernel, operand_types, result_type
from sneppx_jax.rewrite.sites import walk

SMALL_PRODUCT = 2**18
"""Multiplications below which a product stays with XLA, so that small problems compile no kernel."""


def plan_tuned_kernels(program: Program) -> Plan:
    """A replacement for each equation that one of our CPU kernels computes faster."""
    if jax.default_backend() != "cpu":
        return {}
    plan = {}
    for site in walk(program, enter=_may_hold_layers):
        equation = site.equation
        if _is_dense_layer(equation):
            plan[site.path] = Replacement(functools.partial(_dense_layer, equation), equation.invars)
        elif _is_image_convolution(equation):
            plan[site.path] = Replacement(functools.partial(_convolution, equation), equation.invars)
    return plan


def _may_hold_layers(equation: core.JaxprEqn) -> bool:
    """A call of one of our kernels keeps the backend that its caller chose."""
    return can_rebuild(equation) and not is_kernel(equation)


def _kernels_take(equation: core.JaxprEqn) -> bool:
    """Whether the operands and the result are float32, and neither empty nor sharded."""
    arrays = *operand_types(equation), result_type(equation)
    return all(array.size > 0 and array.dtype == jnp.float32 and not _is_sharded(array) for array in arrays)


def _is_sharded(array: ShapedArray) -> bool:
    return any(array.sharding.spec)


def _apply_transpose(linear: Callable[[Array], Array], input_shape: Sequence[int], y: Array) -> Array:
    """The transpose of a linear function, applied to `y`."""
    _, transpose = jax.vjp(linear, jnp.zeros_like(y, shape=input_shape))
    (x,) = transpose(y)
    return x


def _is_dense_layer(equation: core.JaxprEqn) -> bool:
    """Whether the equation is a large `x @ w` or `x @ w.T`, for a matrix `w`."""
    if equation.primitive.name != "dot_general" or not _kernels_take(equation):
        return False
    x, w = operand_types(equation)
    (x_inner_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    if w.ndim != 2 or batch_axes or tuple(x_inner_axes) != (x.ndim - 1,):
        return False
    columns = result_type(equation).shape[-1]
    return x.size * columns >= SMALL_PRODUCT


def _dense_layer(equation: core.JaxprEqn, key: Key, x: Array, w: Array) -> list[Array]:
    (_, w_inner_axes), _ = equation.params["dimension_numbers"]
    if tuple(w_inner_axes) == (0,):
        return [ops.linear(x, w)]
    # `x @ w.T` is the backward pass of a layer, whose kernel reads `w` where it lies.
    return [_apply_transpose(lambda y: ops.linear(y, w), result_type(equation).shape, x)]


def _is_image_convolution(equation: core.JaxprEqn) -> bool:
    """Whether the equation is a 2-D convolution without groups, or the transpose of one."""
    if equation.primitive.name != "conv_general_dilated" or not _kernels_take(equation):
        return False
    params = equation.params
    if result_type(equation).ndim != 4 or params["feature_group_count"] > 1 or params["batch_group_count"] > 1:
        return False
    if _is_transposed(equation) and max(params["window_strides"]) > 1:
        return False
    return min(_leading_padding(equation)) >= 0


def _is_transposed(convolution: core.JaxprEqn) -> bool:
    """A convolution that dilates its input is the transpose of a strided one."""
    return max(convolution.params["lhs_dilation"]) > 1


def _window_shape(convolution: core.JaxprEqn) -> list[int]:
    _, w = operand_types(convolution)
    spatial_axes = convolution.params["dimension_numbers"].rhs_spec[2:]
    return [w.shape[axis] for axis in spatial_axes]


def _leading_padding(convolution: core.JaxprEqn) -> list[int]:
    """The padding at the top and the left: of the convolution, or of the one whose transpose it is."""
    padding = np.array(convolution.params["padding"])[:, 0]
    if _is_transposed(convolution):
        window_reach = (np.array(_window_shape(convolution)) - 1) * convolution.params["rhs_dilation"]
        padding = window_reach - padding
    return padding.tolist()


def _geometry(convolution: core.JaxprEqn) -> ops.ConvGeometry:
    """The geometry of the convolution, or of the one whose transpose it is."""
    params = convolution.params
    strides = params["lhs_dilation"] if _is_transposed(convolution) else params["window_strides"]
    fields = *_window_shape(convolution), *strides, *params["rhs_dilation"], *_leading_padding(convolution)
    return ops.ConvGeometry(*map(int, fields))


def _convolution(equation: core.JaxprEqn, key: Key, x: Array, w: Array) -> list[Array]:
    layout = equation.params["dimension_numbers"]
    x = jnp.transpose(x, channels_last(layout.lhs_spec))
    w = jnp.transpose(w, channels_last(layout.rhs_spec))
    result_axes = channels_last(layout.out_spec)
    result_shape = [result_type(equation).shape[axis] for axis in result_axes]
    geometry = _geometry(equation)
    if _is_transposed(equation):
        _, height, width, _ = x.shape
        flipped = w[:, ::-1, ::-1].swapaxes(0, 3)
        y = _apply_transpose(lambda y: ops.conv2d(y, flipped, None, geometry, height, width), result_shape, x)
    else:
        _, height, width, _ = result_shape
        y = ops.conv2d(x, w, None, geometry, height, width)
    return [y.transpose(np.argsort(result_axes))]
