"""One block of a product with integer weights, which are multiplied as they lie and never become floats."""

from collections.abc import Callable

import numpy as np
from jax import ShapeDtypeStruct

from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.quant_matmul.xla import TINY
from sneppx_kernels.runtime import simd
from sneppx_kernels.runtime.bridge import floats, ints
from sneppx_kernels.runtime.byte_products import COLUMNS, GROUP, PAIRS, method_for, record_words
from sneppx_kernels.runtime.codes import add_group, largest_magnitude, store_record, widen_group
from sneppx_kernels.runtime.indexed import item, prefetch, put
from sneppx_kernels.runtime.sigmoids import sigmoid
from sneppx_kernels.runtime.target import CACHE_LINE, ISA, LANES, compiled, inlined
from sneppx_kernels.runtime.tile import store_tile, zero_tile

ROWS, _VECTORS = ISA.integer_tile
WIDTH = _VECTORS * LANES
"""A register tile's height and width."""

SHORT_ROWS = 4
"""The height of the tile for a few last rows."""

AHEAD = 4096
"""How far ahead, in bytes, weights are fetched for a single row."""


def _row_rounder(bits: int) -> Callable[..., None]:
    record = record_words(bits)

    @inlined
    def round_rows(records: np.ndarray, x: np.ndarray) -> None:
        """Write the rows as [tile, group, record]. A short last tile keeps stale records, whose results are dropped."""
        for i in range(len(x)):
            own = records[i // ROWS, :, i % ROWS * record :]
            # Two short loops overlap their iterations better than a long one.
            for group in range(len(own)):
                put(own, (group, 0), largest_magnitude(simd.load_within(x, (i, group * GROUP), GROUP)))
            for group in range(len(own)):
                top = item(own, (group, 0))
                inverse = np.float32(127) / top if top > TINY else np.float32(0)
                scale = top / np.float32(127) + (top - top)  # NaN unless every value is finite
                store_record(own, (group, 0), simd.load_within(x, (i, group * GROUP), GROUP) * inverse, scale, bits)

    return round_rows


def _tile_multiplier(bits: int, rows: int, width: int) -> Callable[..., None]:
    @inlined
    def multiply_tile(
        y: np.ndarray,
        corner: tuple[int, int],
        records: np.ndarray,
        weights: tuple[np.ndarray, np.ndarray],
        blocks: np.ndarray,
        fetched: tuple[int, int],
    ) -> None:
        """Compute the tile from `y[corner]`, and prefetch the bytes in the range `fetched` after each block's start."""
        i, j = corner
        codes, scales = weights
        for row in range(i, i + rows):  # A store that misses the cache would hold up all that follow it.
            prefetch(y, (row, j))
            prefetch(y, (row, j + width // 2))
        tile = zero_tile(rows, width)
        for group in range(len(blocks)):
            for offset in range(fetched[0], fetched[1], CACHE_LINE):
                prefetch(blocks, (group, offset))
            tile = add_group(tile, records, codes, (group, j), simd.load(scales, (group, j), width), bits)
        store_tile(y, i, j, tile)

    return multiply_tile


def _strip_multiplier(bits: int) -> Callable[..., None]:
    block_bytes = COLUMNS * GROUP * bits // 8
    widens = method_for(bits).widens
    tall = _tile_multiplier(bits, ROWS, WIDTH)
    short = _tile_multiplier(bits, SHORT_ROWS, WIDTH)
    single = _tile_multiplier(bits, 1, COLUMNS)

    @inlined
    def multiply_strip(
        y: np.ndarray, records: np.ndarray, blocks: np.ndarray, scales: np.ndarray, panel: np.ndarray
    ) -> None:
        """Every row times one stored tile of columns."""
        if len(y) == 1:
            single(y, (0, 0), records[0], (blocks, scales), blocks, (AHEAD, AHEAD + block_bytes))
            return
        # The register tiles that share these blocks also share the work of prefetching the next ones.
        sharing = -(-len(y) // ROWS) * (COLUMNS // WIDTH)
        share = -(-block_bytes // (sharing * CACHE_LINE)) * CACHE_LINE
        start = len(blocks) * block_bytes
        end = start + block_bytes
        for j in range(0, COLUMNS, WIDTH):
            if widens and not _is_short(len(y)):
                for group in range(len(blocks)):
                    widen_group(panel, blocks, (group, j), WIDTH, bits)
            for i in range(0, len(y), ROWS):
                fetched = start, min(start + share, end)
                start = fetched[1]
                if _is_short(len(y) - i):
                    short(y, (i, j), records[i // ROWS], (blocks, scales), blocks, fetched)
                elif widens:
                    tall(y, (i, j), records[i // ROWS], (panel, scales), blocks, fetched)
                else:
                    tall(y, (i, j), records[i // ROWS], (blocks, scales), blocks, fetched)

    return multiply_strip


@inlined
def _is_short(rows: int) -> bool:
    return rows <= SHORT_ROWS < ROWS


@inlined
def _apply_gates(y: np.ndarray, gates: np.ndarray) -> None:
    """`y *= silu(gates)`, for a whole stored tile of columns."""
    for i in range(len(y)):
        for j in range(0, COLUMNS, LANES):
            gate = simd.load(gates, (i, j), LANES)
            simd.store(y, (i, j), gate * sigmoid(gate) * simd.load(y, (i, j), LANES))


def integer_multiply(format: WeightFormat) -> Callable[..., None]:
    """The inner product of the formats whose blocks `add_group` reads."""
    round_rows = _row_rounder(format.bits)
    multiply_strip = _strip_multiplier(format.bits)

    @compiled
    def multiply(
        y: np.ndarray,
        x: np.ndarray,
        matrix: tuple[np.ndarray, np.ndarray],
        first_column: int,
        gated: bool,
        scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
    ) -> None:
        """If `gated`, the first half of the matrix's tiles are the gates of the second half."""
        values, scales = matrix
        records, panel, gates = scratch
        round_rows(records, x)
        halves = 2 if gated else 1
        for j in range(0, y.shape[1], COLUMNS):
            strip = y[:, j : j + COLUMNS]
            for half in range(halves):
                tile = (first_column + j) // COLUMNS + half * (len(values) // 2)
                target = gates[: len(y), :COLUMNS] if gated and half == 0 else strip
                multiply_strip(target, records, values[tile], scales[tile], panel)
            if gated:
                _apply_gates(strip, gates)

    return multiply


def scratch_for(format: WeightFormat, rows: int, inner: int, dtype: np.dtype) -> tuple[ShapeDtypeStruct, ...]:
    """What `integer_multiply` needs for whole register tiles of rows: their records, a panel, and their gates."""
    groups = -(-inner // GROUP)
    records = floats(rows // ROWS, groups, ROWS * record_words(format.bits))
    panel = ints(groups if method_for(format.bits).widens else 0, PAIRS * WIDTH)
    return records, panel, ShapeDtypeStruct((rows, COLUMNS), dtype)
