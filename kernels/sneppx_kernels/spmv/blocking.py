"""Cut a CSR structure into the dense squares that a TPU multiplies."""

import numpy as np

from sneppx_kernels.spmv.layouts import BLOCK, WORD, Blocks


def pack_blocks(row_ptrs: np.ndarray, col_indices: np.ndarray, limit: int) -> tuple[Blocks, np.ndarray]:
    """The squares that hold an entry, and where each entry went. They may store `limit` values."""
    rows = np.arange(len(row_ptrs) - 1, dtype=np.int64).repeat(np.diff(row_ptrs))
    keys, square = np.unique(((rows // BLOCK) << 32) | (col_indices // BLOCK), return_inverse=True)
    if len(keys) * BLOCK**2 > limit:
        raise ValueError(
            f"the {len(rows)} entries lie in {len(keys)} squares of {BLOCK} x {BLOCK}, which would store "
            f"{len(keys) * BLOCK**2} values, and the limit is {limit}; use backend='xla' for so scattered a matrix"
        )
    row = rows % BLOCK
    column = col_indices % BLOCK
    masks = np.zeros((len(keys), BLOCK // WORD, BLOCK), np.uint32)
    np.bitwise_or.at(masks, (square, row // WORD, column), (1 << row % WORD).astype(np.uint32))
    down = (keys >> 32).astype(np.int32)
    across = (keys % (1 << 32)).astype(np.int32)
    slots = (square * BLOCK + row) * BLOCK + column
    return Blocks(down, across, masks.ravel().view(np.int32)), slots.astype(np.int32)
