"""Convolutions over one or two axes, in any layout: plain, grouped and transposed ones, and their gradients."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax.rewrite.graph import Node
from sneppx_jax.rewrite.matching import Match, apply_transpose, require, require_plain_product
from sneppx_jax.rewrite.programs import channels_last
from sneppx_jax.rewrite.views import Values
from sneppx_kernels.convolution import rules

MOST_TAPS = 49
"""A window with more taps than this and than the result has pixels is taken for the gradient in some filters."""


def match(node: Node) -> Match:
    require_plain_product(node)
    require(node.type.ndim in (3, 4), "it does not run over one or two axes")
    lhs, rhs = node.operands
    params = node.params
    layout = params["dimension_numbers"]
    rhs_out, rhs_in, *rhs_space = layout.rhs_spec
    result_axes = channels_last(layout.out_spec)
    _, *pixels, _ = (node.type.shape[axis] for axis in result_axes)
    taps = math.prod(rhs.type.shape[axis] for axis in rhs_space)
    is_large = taps > max(MOST_TAPS, math.prod(pixels)) and max(params["window_strides"]) <= 4
    is_filter_gradient = params["batch_group_count"] > 1 or (is_large and params["feature_group_count"] == 1)
    dtype = jnp.result_type(lhs.type.dtype, rhs.type.dtype, node.type.dtype)

    def compute(values: Values) -> list[Array]:
        x = jnp.transpose(values[lhs], channels_last(layout.lhs_spec)).astype(dtype)
        w = jnp.transpose(values[rhs], (*rhs_space, rhs_in, rhs_out)).astype(dtype)
        if is_filter_gradient:
            y = _filter_gradient(node, x, w, pixels)
        else:
            y = rules.conv(
                x,
                w,
                strides=params["window_strides"],
                padding=params["padding"],
                dilation=params["rhs_dilation"],
                input_dilation=params["lhs_dilation"],
                groups=params["feature_group_count"],
            )
        return [y.transpose(np.argsort(result_axes)).astype(node.type.dtype)]

    return Match(node.operands, compute)


def _filter_gradient(node: Node, x: Array, w: Array, pixels: list[int]) -> Array:
    """A convolution is also the gradient in the filters of another, in which the batch and the channels are swapped.

    So are the strides and the dilation, and the taps and the result's pixels.
    """
    params = node.params
    images = x.swapaxes(0, -1)
    cotangent = jnp.moveaxis(w, -2, 0)
    groups = params["batch_group_count"]

    before, _ = np.transpose(params["padding"])
    size = (np.array(images.shape[1:-1]) - 1) * params["lhs_dilation"] + 1
    last_window = (np.array(cotangent.shape[1:-1]) - 1) * params["rhs_dilation"]
    last_tap = (np.array(pixels) - 1) * params["window_strides"]
    after = last_window + last_tap + 1 - size - before
    convolve = functools.partial(
        rules.conv,
        images,
        strides=params["rhs_dilation"],
        padding=tuple(zip(before.tolist(), after.tolist(), strict=True)),
        dilation=params["window_strides"],
        input_dilation=params["lhs_dilation"],
        groups=groups,
    )
    gradient = apply_transpose(convolve, (*pixels, len(x) // groups, w.shape[-1]), cotangent)
    return jnp.moveaxis(gradient, -2, 0)
