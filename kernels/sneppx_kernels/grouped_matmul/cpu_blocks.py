"""One block of a product: pack a slab of the right-hand side into cache, then stream rows past it."""

import functools
from collections.abc import Callable

import numpy as np

from sneppx_kernels.runtime import pairs, slabs
from sneppx_kernels.runtime.indexed import prefetch, reshaped
from sneppx_kernels.runtime.matrix import copy, fill, matmul
from sneppx_kernels.runtime.simd import load, load_within, splat, store, total
from sneppx_kernels.runtime.slabs import DEPTH, STRIP, WIDTH
from sneppx_kernels.runtime.target import LANES, compiled, inlined

PANEL = DEPTH, WIDTH + STRIP
"""The shape of `multiply`'s scratch, which holds a slab and a strip of a transposed `x`."""

STAGED_DEPTH = 128
"""Floats or pairs along the inner axis that `staged` converts at a time."""

FEW_ROWS = 12
"""For this few rows, time goes to reading `w`. It is then read in place, `STREAMS` of its rows at a time."""
STREAMS = 16
FEW_DOTS = 4
"""Likewise when `w` is transposed."""

NEAR_BYTES = 640
"""A transposed `x` whose columns lie further apart is copied, since few of them would stay in a cache together."""
_ROWS_AHEAD = 24

_WIDE = 2 * LANES


@compiled
def _dots(y: np.ndarray, x: np.ndarray, w: np.ndarray) -> None:
    """`y = x @ w.T` with the lanes along the inner axis, which reads `w` in place, four distant rows at a time."""
    quarter = -(-len(w) // 4)
    last = len(w) - 1
    whole = x.shape[1] - x.shape[1] % _WIDE
    for j in range(quarter):
        rows = j, min(j + quarter, last), min(j + 2 * quarter, last), min(j + 3 * quarter, last)
        for i in range(len(y)):
            a = b = c = d = splat(0.0, _WIDE)
            for k in range(0, whole, _WIDE):
                part = load(x, (i, k), _WIDE)
                a += part * load(w, (rows[0], k), _WIDE)
                b += part * load(w, (rows[1], k), _WIDE)
                c += part * load(w, (rows[2], k), _WIDE)
                d += part * load(w, (rows[3], k), _WIDE)
            sums = a, b, c, d
            for r in range(4):
                dot = sums[r]
                if whole < x.shape[1]:
                    dot += load_within(x, (i, whole), _WIDE) * load_within(w, (rows[r], whole), _WIDE)
                y[i, rows[r]] = total(dot)


@inlined
def _gather_strip(target: np.ndarray, source: np.ndarray) -> None:
    """Copy short rows that lie too far apart for the processor's own prefetcher."""
    for k in range(len(source)):
        for j in range(0, STRIP, LANES):
            prefetch(source, (k + _ROWS_AHEAD, j))
            store(target, (k, j), load_within(source, (k, j), LANES))


def by_slabs(matmul: Callable[..., None]) -> Callable[..., None]:
    """Make `y = x @ w` or `y += x @ w` for any size from a cache-sized `matmul`. `w` may be transposed."""
    multiply_strip = slabs.strip_product(matmul)

    @inlined
    def multiply_slab(y: np.ndarray, x: np.ndarray, slab: np.ndarray, spare: np.ndarray, accumulate: bool) -> None:
        for i in range(0, len(y), STRIP):
            strip = x[i : i + STRIP]
            if x.strides[1] > NEAR_BYTES:
                columns = reshaped(spare, (x.shape[1], STRIP))
                _gather_strip(columns, strip.T)
                strip = columns.T[: len(strip)]
            multiply_strip(y[i : i + STRIP], strip, slab, accumulate)

    @inlined
    def add(y: np.ndarray, x: np.ndarray, w: np.ndarray, transposed: bool, panel: np.ndarray, accumulate: bool) -> None:
        inner = x.shape[1]
        depth = slabs.even_depth(inner)
        spare = reshaped(panel, (WIDTH + STRIP, DEPTH))[WIDTH:]
        for j in range(0, y.shape[1], WIDTH):
            stop = min(j + WIDTH, y.shape[1])
            slab = reshaped(panel, slabs.slab_shape(stop - j))
            for number in range(-(-inner // depth)):
                part = slice(number * depth, min((number + 1) * depth, inner))
                if transposed:
                    slabs.pack_transposed(slab, w[j:stop, part])
                else:
                    slabs.pack(slab, w[part, j:stop])
                filled = slab[:, : part.stop - part.start]
                multiply_slab(y[:, j:stop], x[:, part], filled, spare, accumulate or number > 0)

    return add


_of_floats = by_slabs(matmul)
_of_pairs = by_slabs(pairs.matmul)


@compiled
def multiply(y: np.ndarray, x: np.ndarray, w: np.ndarray, transposed: bool, panel: np.ndarray) -> None:
    """`y = x @ w`, or `y = x @ w.T`, for `x` and `y` in float32."""
    if x.shape[1] == 0:
        fill(y, 0.0)
    elif len(y) <= FEW_DOTS and transposed:
        _dots(y, x, w)
    elif len(y) <= FEW_ROWS and not transposed and y.shape[1] % LANES == 0:
        for k in range(0, x.shape[1], STREAMS):
            matmul(y, x[:, k:], w[k : k + STREAMS], k > 0)
    else:
        _of_floats(y, x, w, transposed, panel, False)


@compiled
def multiply_pairs(
    y: np.ndarray, x: np.ndarray, w: np.ndarray, _: tuple[bool, bool], scratch: tuple[np.ndarray, ...]
) -> None:
    """`y = x @ w.T` in bfloat16, for an even inner axis. The operands then lie as `pairs` already."""
    panel, buffer = scratch
    sums = buffer[: len(y), : y.shape[1]]
    _of_pairs(sums, pairs.as_words(x), pairs.as_words(w), True, panel, False)
    copy(y, sums)


@functools.cache
def staged(paired: bool) -> Callable[..., None]:
    """Make a `multiply` for any dtype, which copies the operands to float32 or to `pairs`, a piece at a time.

    It takes `x` as it lies, and whether that and `w` are transposed.
    """
    along = pairs.along_rows if paired else copy
    down = pairs.down_columns if paired else copy
    add = _of_pairs if paired else _of_floats
    per_word = 2 if paired else 1
    depth = STAGED_DEPTH * per_word

    @inlined
    def stage(buffer: np.ndarray, source: np.ndarray, k: int, inner_first: bool) -> None:
        if inner_first:
            down(buffer, source[k : k + depth])
        else:
            along(buffer, source[:, k : k + depth])

    @compiled
    def multiply(
        y: np.ndarray, x: np.ndarray, w: np.ndarray, transposed: tuple[bool, bool], scratch: tuple[np.ndarray, ...]
    ) -> None:
        panel, left, right, buffer = scratch
        x_transposed, w_transposed = transposed
        sums = buffer[: len(y), : y.shape[1]]
        inner = len(x) if x_transposed else x.shape[1]
        if inner == 0:
            fill(sums, 0.0)
        for k in range(0, inner, depth):
            words = -(-min(depth, inner - k) // per_word)
            height, width = y.shape
            a = left[:words, :height] if x_transposed else left[:height, :words]
            b = right[:width, :words] if w_transposed else right[:words, :width]
            stage(a, x, k, x_transposed)
            stage(b, w, k, not w_transposed)
            add(sums, a.T if x_transposed else a, b, w_transposed, panel, k > 0)
        copy(y, sums)

    return multiply
