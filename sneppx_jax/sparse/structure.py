"""Check a sparse structure on the host, and note what the kernels need to know about it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from sneppx_jax._core.checks import check_int
from sneppx_kernels.spmv.layouts import Strategy

Indices = ArrayLike | Sequence[int]

MAX_INDEX = 2**31 - 64
"""The most rows, columns or stored values: indices are 32-bit, with room for a vector's lanes."""
ALWAYS_ALLOWED = 1 << 24
"""Up to this many rows or stored values, no matrix is refused for being out of proportion to its entries."""
MOST_ENTRIES = 1 << 28
"""No product gives more entries than this."""
MOST_ELEMENTS = 1 << 35
"""No dense result has more elements than this."""
SIDE_PER_BYTE = 16
"""The most rows or columns for each uncompressed byte of a file, once there are more than `ALWAYS_ALLOWED`."""
LONG_SUM = 1 << 17
"""A row or column with more entries than this is never added up one entry after another in float32."""
SAMPLING = 256
"""Long columns are found by looking at one entry in this many."""

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def row_of_each_entry(row_lengths: ArrayLike) -> np.ndarray:
    lengths = np.asarray(row_lengths)
    return np.arange(len(lengths), dtype=np.int32).repeat(lengths)


class Structure(NamedTuple):
    """The int32 arrays of compressed sparse rows."""

    col_indices: np.ndarray
    row_ptrs: np.ndarray
    row_lengths: np.ndarray

    def row_indices(self) -> np.ndarray:
        return row_of_each_entry(self.row_lengths)

    def is_canonical(self) -> bool:
        """Whether the columns rise within each row, so that none is repeated."""
        rising = np.ones(len(self.col_indices) + 1, bool)
        np.greater(self.col_indices[1:], self.col_indices[:-1], out=rising[1:-1])
        rising[self.row_ptrs] = True
        return bool(rising.all())


def on_host(name: str, x: object) -> np.ndarray:
    """An array that decides a structure, and so must be known now."""
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but must be known here; inside jit, use CSR.from_coo or with_values")
    return np.asarray(x)


def check_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Refuse a shape that 32-bit indices cannot cover, before anything is allocated for it."""
    if len(shape) != 2:
        raise ValueError(f"shape must be (rows, columns), got {shape}")
    check_int(0, **{"shape[0]": shape[0], "shape[1]": shape[1]})
    if max(shape) > MAX_INDEX:
        raise ValueError(f"shape {tuple(map(int, shape))} is beyond 32-bit indices: the limit is {MAX_INDEX} a side")
    return int(shape[0]), int(shape[1])


def check_claim(shape: Sequence[int], size: int) -> None:
    """Refuse a shape whose row pointers or vectors would dwarf a file of `size` bytes."""
    limit = max(ALWAYS_ALLOWED, SIDE_PER_BYTE * size)
    if max(check_shape(shape)) > limit:
        raise ValueError(
            f"the header claims shape {shape}, but the limit for a file of {size} bytes is {limit} a side; "
            "if that is meant, read it with SciPy and use CSR.from_scipy"
        )


def check_result(operation: str, entries: int, remedy: str) -> None:
    """Refuse a result that would fill the memory, before anything is allocated for it."""
    if entries > MOST_ENTRIES:
        raise ValueError(f"{operation} would give {entries:,} entries, and the limit is {MOST_ENTRIES:,}; {remedy}")


def check_dense(shape: Sequence[int]) -> None:
    """Refuse a dense result that no memory holds. XLA would end the process."""
    if math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(
            f"the result would be a dense array of shape {tuple(shape)}, and the limit is {MOST_ELEMENTS:,} elements; "
            "keep the operands sparse, or take a slice first"
        )


def check_indices(name: str, given: Indices, limit: int) -> np.ndarray:
    """A vector of integers in [0, limit), as int32."""
    x = on_host(name, given)
    if x.ndim != 1 or len(x) > MAX_INDEX:
        raise ValueError(f"{name} must be a vector of at most {MAX_INDEX} entries, got shape {x.shape}")
    if len(x) == 0:
        return x.astype(np.int32)
    if x.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got {x.dtype}")
    # Read without a sign, a negative number is larger than any other, so one pass finds both faults.
    unsigned = x.view(x.dtype.str.replace("i", "u"))
    if int(unsigned.max()) > min(limit - 1, np.iinfo(x.dtype).max):
        place = np.argmax((x < 0) | (x >= limit))
        raise ValueError(f"{name}[{place}] is {x[place]}, outside [0, {limit})")
    return x.astype(np.int32, copy=False)


def check_structure(col_indices: Indices, row_ptrs: Indices, shape: tuple[int, int]) -> Structure:
    columns = check_indices("col_indices", col_indices, shape[1])
    pointers = check_indices("row_ptrs", row_ptrs, MAX_INDEX + 1)
    if len(pointers) != shape[0] + 1 or pointers[0] != 0 or pointers[-1] != len(columns):
        raise ValueError(
            f"row_ptrs must have {shape[0] + 1} entries from 0 to {len(columns)}, "
            f"got {len(pointers)}: {np.array2string(pointers, threshold=6)}"
        )
    lengths = np.diff(pointers)
    if lengths.min(initial=0) < 0:
        row = np.argmax(lengths < 0)
        raise ValueError(f"row_ptrs[{row + 1}] is {pointers[row + 1]}, less than the {pointers[row]} before it")
    return Structure(columns, pointers, lengths)


def choose_strategy(structure: Structure) -> Strategy:
    """The kernels for a product with a vector, and which sums need care."""
    entries = len(structure.col_indices)
    longest = int(structure.row_lengths.max(initial=0))
    mean = entries / max(len(structure.row_lengths), 1)

    cpu = "vector_csr" if mean >= 8 else "scalar_csr"
    if longest > np.clip(entries // 64, 4096, LONG_SUM):
        cpu = "merge_path"
    # A GPU's rows run side by side and wait for the longest, so far less skew calls for the merge path there.
    gpu = "vector_csr" if mean >= 4 else "scalar_csr"
    if longest > np.clip(4 * mean, 32, LONG_SUM):
        gpu = "merge_path"
    return Strategy(cpu, gpu, long_rows=longest > LONG_SUM, long_columns=_has_long_column(structure))


def strategy_for_any(shape: tuple[int, int], capacity: int) -> Strategy:
    """What suits every structure of this size, so that they all share one compiled program."""
    long_rows = min(capacity, shape[1]) > LONG_SUM
    long_columns = min(capacity, shape[0]) > LONG_SUM
    return Strategy("merge_path", "merge_path", long_rows, long_columns)


def _has_long_column(structure: Structure) -> bool:
    """Judged from a sample, because counting every column would triple the time that making a matrix takes."""
    entries = len(structure.col_indices)
    if min(entries, len(structure.row_lengths)) <= LONG_SUM:
        return False
    # Multiples of the golden ratio spread evenly, and fall in step with no pattern of the rows.
    blocks = np.arange(entries // SAMPLING)
    offsets = (blocks * (_GOLDEN_RATIO * SAMPLING)).astype(np.int64) % SAMPLING
    _, counts = np.unique(structure.col_indices[blocks * SAMPLING + offsets], return_counts=True)
    return bool(counts.max() * SAMPLING > 0.9 * LONG_SUM)
