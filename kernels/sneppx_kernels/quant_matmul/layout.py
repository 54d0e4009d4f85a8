"""How integer weights lie in memory. These functions take NumPy and JAX arrays alike.

A matrix [columns, inner] is padded with zeros and cut into *tiles* of 32 columns. A tile's *block* is one group of 32
inner positions. It has 8 *quads* of inner positions, each with 32 columns of 4 codes: the order in which byte
dot-product instructions want them. A weight's format decides how a block's codes become bytes.
"""

from typing import TypeVar

import numpy as np
from jax import Array

GROUP = COLUMNS = 32
QUAD = 4

AnyArray = TypeVar("AnyArray", np.ndarray, Array)


def pad(x: AnyArray, *multiples: int) -> AnyArray:
    """Add zeros until the last axes are multiples of these."""
    sizes = x.shape[-len(multiples) :]
    missing = [-size % multiple for size, multiple in zip(sizes, multiples, strict=True)]
    if not any(missing):
        return x
    widths = [(0, 0)] * (x.ndim - len(missing)) + [(0, extra) for extra in missing]
    return x.__array_namespace__().pad(x, widths)


def to_blocks(codes: AnyArray, scales: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Whole tiles of codes [..., columns, inner] and scales [..., columns, groups] as [..., tiles, groups, block]."""
    *stack, columns, groups = scales.shape
    tiles = columns // COLUMNS
    # A quad moves as one word, which NumPy does several times as fast as its four bytes.
    quads = codes.ravel().view(np.uint32).reshape(*stack, tiles, COLUMNS, groups * GROUP // QUAD)
    blocks = quads.swapaxes(-1, -2).ravel().view(np.uint8).reshape(*stack, tiles, groups, COLUMNS * GROUP)
    return blocks, scales.reshape(*stack, tiles, COLUMNS, groups).swapaxes(-1, -2)


def from_blocks(blocks: AnyArray, scales: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The inverse of `to_blocks`. A tile may have been cut down to fewer columns."""
    *stack, tiles, groups, columns = scales.shape
    quads = blocks.reshape(*stack, tiles, groups * GROUP // QUAD, columns, QUAD)
    codes = quads.swapaxes(-2, -3).reshape(*stack, tiles * columns, groups * GROUP)
    return codes, scales.swapaxes(-1, -2).reshape(*stack, tiles * columns, groups)


def scaled(integers: AnyArray, scales: AnyArray) -> AnyArray:
    """The float32 values of grouped integers. The last group may be short."""
    padded = pad(integers, GROUP)
    groups = padded.reshape(*scales.shape, GROUP).astype(np.float32)
    values = groups * scales[..., None].astype(np.float32)
    return values.reshape(padded.shape)[..., : integers.shape[-1]]
