"""Inspect a CSR structure on the host and rearrange it. Each packer also says where every entry went.

These run once for a matrix and allocate, so they are ordinary Numba functions and not kernels. They trust
their input: valid row pointers, and columns that are in range and rise within each row.
"""

import numba
import numpy as np

from sneppx_kernels.spmv.layouts import SLICE, TILE_COLUMN_BITS, TILE_ROW_BITS, Diagonals, Tiles

_host = numba.njit(cache=True, nogil=True)


@_host
def count_diagonals(row_ptrs: np.ndarray, col_indices: np.ndarray, columns: int, every: int) -> tuple[int, int]:
    """The diagonals and the entries in every `every`-th slice."""
    rows, diagonals, entries = len(row_ptrs) - 1, 0, 0
    seen_in = np.zeros(columns + SLICE, np.int32)
    for first in range(0, rows, SLICE * every):
        for row in range(first, min(first + SLICE, rows)):
            for entry in range(row_ptrs[row], row_ptrs[row + 1]):
                key = np.uint64(col_indices[np.uint64(entry)] + SLICE - (row - first))
                diagonals += seen_in[key] != first + 1
                seen_in[key] = first + 1
            entries += row_ptrs[row + 1] - row_ptrs[row]
    return diagonals, entries


@_host
def _fill_diagonals(
    row_ptrs: np.ndarray, col_indices: np.ndarray, columns: int, a: Diagonals, slots: np.ndarray
) -> None:
    rows, count = len(row_ptrs) - 1, 0
    after = np.zeros(columns + SLICE, np.int32)  # One more than the latest diagonal with each key.
    for first in range(0, rows, SLICE):
        start = a.starts[first // SLICE] = count
        for lane in range(min(SLICE, rows - first)):
            for entry in range(row_ptrs[first + lane], row_ptrs[first + lane + 1]):
                column = col_indices[np.uint64(entry)] - lane
                key = np.uint64(column + SLICE)
                if after[key] <= start:
                    a.columns[count] = column
                    count += 1
                    after[key] = count
                a.masks[np.uint64(after[key] - 1)] |= 1 << lane
                slots[np.uint64(entry)] = (after[key] - 1) * SLICE + lane
    a.starts[-1] = count


def pack_diagonals(
    row_ptrs: np.ndarray, col_indices: np.ndarray, columns: int, count: int
) -> tuple[Diagonals, np.ndarray]:
    """`count` comes from `count_diagonals` over every slice."""
    slices = -(-(len(row_ptrs) - 1) // SLICE)
    layout = Diagonals(np.empty(slices + 1, np.int32), np.empty(count, np.int32), np.zeros(count, np.uint16))
    slots = np.empty_like(col_indices)
    _fill_diagonals(row_ptrs, col_indices, columns, layout, slots)
    return layout, slots


@_host
def _fill_tiles(row_ptrs: np.ndarray, col_indices: np.ndarray, a: Tiles, slots: np.ndarray) -> None:
    """A counting sort of each band, by column or, where the band is too sparse for that, by groups of columns."""
    tiles = (len(a.starts) - 1) // (len(a.bands) - 1)
    for band in range(len(a.bands) - 1):
        begin, end = row_ptrs[a.bands[band]], row_ptrs[a.bands[band + 1]]
        mine = col_indices[begin:end]
        low, high, shift = (mine.min(), mine.max(), 0) if end > begin else (0, 0, 0)
        while (high - low) >> shift > (end - begin) // 2 and shift < TILE_COLUMN_BITS:
            shift += 1
        low >>= shift
        next_slot = np.zeros((high >> shift) - low + 2, np.int32)
        for column in mine:
            next_slot[np.uint64((column >> shift) - low + 1)] += 1
        next_slot[0] = begin
        for bucket in range(1, len(next_slot)):
            next_slot[bucket] += next_slot[bucket - 1]
        for tile in range(tiles):
            bucket = (tile << TILE_COLUMN_BITS >> shift) - low
            a.starts[band * tiles + tile] = next_slot[min(max(bucket, 0), len(next_slot) - 1)]
        for row in range(a.bands[band], a.bands[band + 1]):
            for entry in range(row_ptrs[row], row_ptrs[row + 1]):
                column = col_indices[np.uint64(entry)]
                slot = slots[np.uint64(entry)] = next_slot[np.uint64((column >> shift) - low)]
                next_slot[np.uint64((column >> shift) - low)] = slot + 1
                a.places[np.uint64(slot)] = (column & (1 << TILE_COLUMN_BITS) - 1) << TILE_ROW_BITS | row - a.bands[
                    band
                ]
    a.starts[-1] = len(slots)


def pack_tiles(row_ptrs: np.ndarray, col_indices: np.ndarray, columns: int) -> tuple[Tiles, np.ndarray]:
    rows, entries = len(row_ptrs) - 1, len(col_indices)
    # A band ends at the row limit, or sooner where it would hold too much of the work to share out evenly.
    crowded = np.searchsorted(row_ptrs, np.arange(0, entries, max(entries // 16, 1 << 14), np.int32))
    bands = np.union1d(np.append(np.arange(0, rows, 1 << TILE_ROW_BITS), rows), crowded).astype(np.int32)
    tiles = (len(bands) - 1) * -(-columns >> TILE_COLUMN_BITS)
    layout = Tiles(bands, np.empty(tiles + 1, np.int32), np.empty(entries, np.uint32))
    slots = np.empty_like(col_indices)
    _fill_tiles(row_ptrs, col_indices, layout, slots)
    return layout, slots
