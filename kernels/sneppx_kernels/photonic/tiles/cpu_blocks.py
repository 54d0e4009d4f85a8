"""One block of a product with a DAC's codes, on 16-bit integers wherever the values allow.

Codes times codes is then exact. A gradient is rounded, each line to steps of at most 1/8,000 of its largest magnitude.
Each factor is `[lines, inner]`, and is contiguous along one of the two.
"""

from typing import NamedTuple

import numpy as np

from sneppx_kernels.grouped_matmul.cpu_blocks import PANEL, by_slabs
from sneppx_kernels.photonic.tiles.cpu_dac import find_peaks
from sneppx_kernels.runtime import int16_pairs, simd
from sneppx_kernels.runtime.bridge import Buffer, floats
from sneppx_kernels.runtime.indexed import item, prefetch
from sneppx_kernels.runtime.matrix import fill, matmul, padded, product_by
from sneppx_kernels.runtime.simd import Lanes, absolute, load, load_within, splat, store
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.vector import operation

DEPTH = 512
"""The products in one int32 sum."""

LARGEST_SUM = 2.0**31 - 2.0**21
"""It leaves room for rounding a gradient up."""

LARGEST_INT16 = 32767.0
LARGEST_BESIDE_GRADIENT = 511.0
"""Larger codes would leave a gradient too few bits."""

CODES, LEFT_GRADIENT, RIGHT_GRADIENT = range(3)
"""Whether both factors are codes, or else which is a gradient."""

_TWICE = 2 * LANES
_ROWS_AHEAD = 4


class Packed(NamedTuple):
    """A factor as words of two integers, which lie the way that it does."""

    words: Buffer
    scales: Buffer  # [lines]: what each line was multiplied by.


class Scratch(NamedTuple):
    left: Packed
    right: Packed
    sums: Buffer
    panel: Buffer

    @classmethod
    def for_block(cls, height: int, width: int) -> "Scratch":
        def packed(lines: int) -> Packed:
            side = max(padded(lines), DEPTH // 2)
            return Packed(floats(side, side + LANES), floats(padded(lines)))

        return cls(packed(height), packed(width), floats(height, padded(width) + LANES), floats(*PANEL))


_of_floats = by_slabs(matmul)
_of_words = by_slabs(product_by(int16_pairs.multiply_add))
_as_floats = operation(lambda sums: sums)(int16_pairs.sums_as_floats)


@inlined
def _lies_in_rows(factor: np.ndarray) -> bool:
    return factor.strides[1] == factor.itemsize


@inlined
def _fraction(x: Lanes) -> Lanes:
    return absolute(x - simd.nearest_integer(x))


@compiled
def _pack(packed: Packed, factor: np.ndarray) -> tuple[float, float]:
    """Scale and round. Return the largest magnitude, and the sum of the errors: NaN unless all are finite."""
    words, scales = packed
    lines, inner = factor.shape
    if _lies_in_rows(factor):
        peaks = errors = splat(0.0, _TWICE)
        for i in range(lines):
            for k in range(0, inner, _TWICE):
                prefetch(factor, (i + _ROWS_AHEAD, k))
                prefetch(factor, (i + _ROWS_AHEAD, k + LANES))
                both = load_within(factor, (i, k), _TWICE) * item(scales, (i,))
                store(words, (i, k // 2), int16_pairs.paired_along(both))
                peaks = simd.maximum(absolute(both), peaks)
                errors += _fraction(both)
        return simd.largest(peaks), simd.total(errors)

    source = factor.T
    peak = error = splat(0.0, LANES)
    for k in range(0, inner, 2):
        for i in range(0, lines, LANES):
            prefetch(source, (k + _ROWS_AHEAD, i))
            prefetch(source, (k + _ROWS_AHEAD + 1, i))
            scale = load(scales, (i,), LANES)
            first = load_within(source, (k, i), LANES) * scale
            second = load_within(source, (k + 1, i), LANES) * scale if k + 1 < inner else splat(0.0, LANES)
            store(words, (k // 2, i), int16_pairs.paired_across(first, second))
            peak = simd.maximum(simd.maximum(absolute(first), absolute(second)), peak)
            error += _fraction(first) + _fraction(second)
    return simd.largest(peak), simd.total(error)


@compiled
def _pack_codes(packed: Packed, codes: np.ndarray) -> float:
    """Return their largest magnitude, or infinity if they are not all integers."""
    packed.scales[:] = 1
    largest, errors = _pack(packed, codes)
    return largest if errors == 0 else np.inf


@compiled
def _pack_gradient(packed: Packed, gradient: np.ndarray, largest_code: float) -> bool:
    """Give each line as many steps as its sums with such codes have room for. Return whether that worked."""
    if largest_code > LARGEST_BESIDE_GRADIENT:
        return False
    lines, inner = gradient.shape
    steps = min(LARGEST_INT16, LARGEST_SUM / (max(largest_code, 1) * inner))
    scales = packed.scales
    scales[:] = 0
    in_rows = _lies_in_rows(gradient)
    find_peaks(scales[:lines], gradient if in_rows else gradient.T, int(not in_rows))
    for i in range(0, lines, LANES):
        peaks = load(scales, (i,), LANES)
        store(scales, (i,), simd.where(peaks > 0.0, steps / peaks, 1.0))
    _, errors = _pack(packed, gradient)
    return not np.isnan(errors)


@inlined
def _pack_both(left: np.ndarray, right: np.ndarray, kind: int, scratch: Scratch) -> bool:
    if kind == LEFT_GRADIENT:
        return _pack_gradient(scratch.left, left, _pack_codes(scratch.right, right))
    if kind == RIGHT_GRADIENT:
        return _pack_gradient(scratch.right, right, _pack_codes(scratch.left, left))
    largest = max(_pack_codes(scratch.right, right), _pack_codes(scratch.left, left))
    return largest <= LARGEST_INT16 and largest * largest * left.shape[1] <= LARGEST_SUM


@inlined
def _unpack(y: np.ndarray, scratch: Scratch, accumulate: bool) -> None:
    column_steps = scratch.right.scales
    for j in range(0, y.shape[1], LANES):
        store(column_steps, (j,), 1.0 / load(column_steps, (j,), LANES))
    for i in range(len(y)):
        row_step = 1.0 / splat(item(scratch.left.scales, (i,)), LANES)
        for j in range(0, y.shape[1], LANES):
            value = _as_floats(load(scratch.sums, (i, j), LANES)) * row_step * load(column_steps, (j,), LANES)
            simd.store_within(y, (i, j), value + load_within(y, (i, j), LANES) if accumulate else value)


@compiled
def _by_integers(y: np.ndarray, left: np.ndarray, right: np.ndarray, kind: int, scratch: Scratch) -> bool:
    """Return whether the values allowed it."""
    height, width = y.shape
    for k in range(0, left.shape[1], DEPTH):
        if not _pack_both(left[:, k : k + DEPTH], right[:, k : k + DEPTH], kind, scratch):
            return False
        depth = (min(DEPTH, left.shape[1] - k) + 1) // 2
        a = scratch.left.words[:height, :depth] if _lies_in_rows(left) else scratch.left.words[:depth, :height].T
        b = scratch.right.words[:width, :depth] if _lies_in_rows(right) else scratch.right.words[:depth, :width]
        _of_words(scratch.sums[:height, :width], a, b, _lies_in_rows(right), scratch.panel, False)
        _unpack(y, scratch, k > 0)
    return True


@inlined
def _never(y: np.ndarray, left: np.ndarray, right: np.ndarray, kind: int, scratch: Scratch) -> bool:
    return False


_try_integers = _by_integers if int16_pairs.IS_FAST else _never


@compiled
def multiply(y: np.ndarray, left: np.ndarray, right: np.ndarray, kind: int, scratch: Scratch) -> None:
    """`y = left @ right.T`."""
    if left.shape[1] == 0:
        fill(y, 0.0)
    elif not _try_integers(y, left, right, kind, scratch):
        in_rows = _lies_in_rows(right)
        _of_floats(y, left, right if in_rows else right.T, in_rows, scratch.panel, False)
