"""A convolution with so few output channels that most lanes would be empty, such as the gradient in an RGB image.

Every tap gets lanes of its own in one 1 x 1 convolution, and XLA adds up their shifted results.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sneppx_kernels.convolution.cpu_bands import Axis
from sneppx_kernels.convolution.windows import Window
from sneppx_kernels.runtime.target import LANES


def pays(inputs: int, outputs: int, down: Axis, across: Axis) -> bool:
    taps = down.taps * across.taps
    reads_every_pixel = down.stride == across.stride == 1
    few_terms = taps <= 16 * down.phases * across.phases
    return reads_every_pixel and taps >= 4 and few_terms and 0 < outputs <= LANES // 4 and inputs >= 8 * outputs


def _add_along(terms: Sequence[Array], along: Axis, axis: int) -> Array:
    """The sum of one term for each tap along one axis, each shifted to the outputs that it belongs to."""
    shape = list(terms[0].shape)
    size = shape[axis]
    shape[axis] = along.windows
    phases = []
    for phase in range(along.phases):
        shifted = [jnp.zeros(shape, terms[0].dtype)]
        for tap, term in enumerate(terms):
            pixel, remainder = divmod(phase + tap * along.dilation - along.pad, along.phases)
            if remainder == 0:
                shifted += Window(size, along.windows, 1, 1, 1, -pixel).read(term, axis)
        phases.append(functools.reduce(jnp.add, shifted))
    interleaved = jax.lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)
    return jax.lax.slice_in_dim(interleaved, 0, along.outputs, axis=axis)


def add_taps(products: Array, down: Axis, across: Axis) -> Array:
    """The outputs, from images whose channels are those of every tap in turn."""
    rows = jnp.split(products, down.taps, axis=-1)
    row_sums = [_add_along(jnp.split(row, across.taps, axis=-1), across, row.ndim - 2) for row in rows]
    return _add_along(row_sums, down, products.ndim - 3)
