"""Complete a matrix whose file lists only one entry of each symmetric pair."""

import numpy as np
import scipy.sparse


def has_both_triangles(m: scipy.sparse.coo_array) -> bool:
    """Whether there are entries above the diagonal and below it."""
    return bool((m.row < m.col).any() and (m.row > m.col).any())


def mirrored(m: scipy.sparse.coo_array, mirror_values: np.ndarray) -> scipy.sparse.coo_array:
    """`m`, and for each entry off the diagonal one more at the transposed place, with its value in `mirror_values`."""
    off_diagonal = m.row != m.col
    rows = np.concatenate([m.row, m.col[off_diagonal]])
    columns = np.concatenate([m.col, m.row[off_diagonal]])
    values = np.concatenate([m.data, mirror_values[off_diagonal]])
    return scipy.sparse.coo_array((values, (rows, columns)), m.shape)


def undirected(m: scipy.sparse.coo_array) -> scipy.sparse.coo_array:
    """Every edge in both directions. A symmetric matrix has them already, and stays as it is."""
    if m.shape[0] != m.shape[1]:
        raise ValueError(f"an undirected graph's matrix must be square, got shape {m.shape}")
    if has_both_triangles(m):
        by_rows = m.tocsr()
        if (by_rows != by_rows.T).nnz == 0:
            return m
    return mirrored(m, m.data)
