"""The product of two sparse matrices. Its structure is worked out on the host; the values may be traced."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from sneppx_jax.sparse.assembly import Compressed, Entries, assemble
from sneppx_jax.sparse.stored import Stored
from sneppx_jax.sparse.structure import MOST_ENTRIES, check_result, row_of_each_entry
from sneppx_jax.sparse.values import at_least_float32
from sneppx_kernels.scatter.rows import take_rows

MOST_TRACED_TERMS = 1 << 26
"""With traced values, a product keeps two indices for each multiplication."""

SAMPLED_ROWS = 64
"""Those from which the size of a product is estimated."""

_REMEDY = "multiply one after the other, as in A @ (B @ x)"


def sparse_product(A: Stored, B: Stored) -> Compressed:
    """`A @ B`. An entry whose terms cancel stays, so that the structure does not depend on the values."""
    if A.shape[1] != B.shape[0]:
        raise ValueError(f"A @ B needs as many rows in B as A has columns; got shapes {A.shape} and {B.shape}")
    if not (A._has_known_structure() and B._has_known_structure()):
        raise TypeError(
            "A @ B cannot size its result from a traced or sharded structure; close over the matrices and pass "
            f"their values, as in A.with_values(v) @ B, or {_REMEDY}"
        )
    a, b = (M._compressed() if M._is_exact() else assemble(M._host_entries(), M.shape) for M in (A, B))
    terms = np.diff(b.row_ptrs)[a.col_indices].astype(np.int64)  # For each entry of A.
    if isinstance(a.values, jax.core.Tracer) or isinstance(b.values, jax.core.Tracer):
        return _term_by_term(a, b, terms)

    first = a.marked(True)
    second = b.marked(True)
    check_result("A @ B, by an estimate,", _estimated_entries(first, second, terms), _REMEDY)
    dtype = jnp.result_type(a.values, b.values)
    left, right = (M.to_scipy(at_least_float32(np.asarray(M.values, dtype))) for M in (a, b))
    product = left @ right
    product.sort_indices()
    pattern = first @ second
    if product.nnz == pattern.nnz:
        return Compressed(product.data.astype(dtype, copy=False), product.indices, product.indptr, product.shape)
    pattern.sort_indices()  # SciPy has left out what came to zero.
    return Compressed(product[pattern.nonzero()].astype(dtype), pattern.indices, pattern.indptr, pattern.shape)


def _estimated_entries(first: scipy.sparse.csr_array, second: scipy.sparse.csr_array, terms: np.ndarray) -> int:
    """A bound from the number of terms. If that is too large, it is scaled by how some rows really come out."""
    terms_before = np.append(0, terms.cumsum())
    bounds = np.minimum(np.diff(terms_before[first.indptr]), second.shape[1])
    total = int(bounds.sum())
    if total <= MOST_ENTRIES:
        return total
    rows = np.random.default_rng(0).choice(len(bounds), SAMPLED_ROWS, p=bounds / total)
    shares = [(first[row : row + 1] @ second).nnz / bounds[row] for row in rows]
    return int(total * np.mean(shares))


def _term_by_term(a: Compressed, b: Compressed, terms: np.ndarray) -> Compressed:
    count = int(terms.sum())
    if count > MOST_TRACED_TERMS:
        raise ValueError(
            f"A @ B takes {count:,} multiplications; with traced values the limit is {MOST_TRACED_TERMS:,}; {_REMEDY}"
        )
    in_a = row_of_each_entry(terms)
    first_terms = terms.cumsum() - terms
    in_b = (np.arange(count) + (b.row_ptrs[a.col_indices] - first_terms)[in_a]).astype(np.int32)
    rows = row_of_each_entry(a.row_lengths())
    values = take_rows(a.values[:, None], in_a) * take_rows(b.values[:, None], in_b)
    return assemble(Entries(rows[in_a], b.col_indices[in_b], values[:, 0]), (a.shape[0], b.shape[1]))
