"""How integer weights lie in memory. These functions take NumPy and JAX arrays alike.

A matrix [columns, inner] is padded with zeros and cut into blocks of 32 columns by one group of 32. A block has 8
quads of inner positions, each with 32 columns of 4 bytes: the order in which byte dot-product instructions want them.
A code is its integer plus 2 ** (bits - 1). INT4 keeps quad q + 4 in the high nibbles of quad q.
"""

from typing import Any

import numpy as np

GROUP = COLUMNS = 32


def pad(x: Any, *multiples: int) -> Any:
    """Add zeros until the last axes are multiples of these."""
    widths = [(0, -size % multiple) for size, multiple in zip(x.shape[-len(multiples) :], multiples, strict=True)]
    if not any(extra for _, extra in widths):
        return x
    return x.__array_namespace__().pad(x, [(0, 0)] * (x.ndim - len(widths)) + widths)


def bits_of(blocks: Any) -> int:
    return 8 * blocks.shape[-1] // (COLUMNS * GROUP)


def pack(integers: Any, scales: Any, bits: int) -> tuple[Any, Any]:
    """Integers [..., columns, inner] and scales [..., columns, groups] as [..., tiles, groups, bytes or 32]."""
    integers, scales = pad(integers, COLUMNS, GROUP), pad(scales, COLUMNS, 1)
    *stack, columns, groups = scales.shape
    tiles = *stack, columns // COLUMNS
    codes = integers.astype(np.uint8) + np.uint8(2 ** (bits - 1))
    quads = codes.reshape(*tiles, COLUMNS, 8 * groups, 4).swapaxes(-2, -3).reshape(*tiles, groups, COLUMNS * GROUP)
    blocks = quads if bits == 8 else quads[..., :512] | quads[..., 512:] << 4
    return blocks, scales.reshape(*tiles, COLUMNS, groups).swapaxes(-1, -2)


def unpack(blocks: Any, scales: Any) -> tuple[Any, Any]:
    """The inverse of `pack`, with the padding left in. A tile may have been cut down to fewer columns."""
    *stack, tiles, groups, width = scales.shape
    zero = 128
    if blocks.shape[-1] < width * GROUP:
        blocks, zero = blocks.__array_namespace__().concatenate([blocks & 15, blocks >> 4], axis=-1), 8
    codes = blocks.reshape(*stack, tiles, 8 * groups, width, 4).swapaxes(-2, -3)
    integers = (codes - np.uint8(zero)).astype(np.int8).reshape(*stack, tiles * width, groups * GROUP)
    return integers, scales.swapaxes(-1, -2).reshape(*stack, tiles * width, groups)


def scaled(integers: Any, scales: Any) -> Any:
    """The float32 values of grouped integers. The last group may be short."""
    groups = pad(integers, GROUP).reshape(*scales.shape, GROUP).astype(np.float32) * scales[..., None].astype(
        np.float32
    )
    return groups.reshape(*scales.shape[:-1], scales.shape[-1] * GROUP)[..., : integers.shape[-1]]
