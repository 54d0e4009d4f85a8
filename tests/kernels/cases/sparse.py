"""Sparse products and the operations along a graph's edges."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sneppx_jax as sx
from tests.kernels.cases.case import Case, random_mask


def sparse(name, pattern, layout="csr", width=None, transposed=False, kernel=None):
    """The product of a matrix with this pattern, as a function of its values and of x."""
    rows, columns = np.nonzero(pattern)
    A = sx.sparse.CSR.from_dense(pattern)
    slots = np.arange(len(rows))
    if layout == "ell":
        A = sx.sparse.ELL.from_csr(A)
        slots = (slots - np.searchsorted(rows, rows)) * len(pattern) + rows

    @functools.cache
    def matrix():
        with jax.ensure_compile_time_eval():
            result = A if layout in ("csr", "ell") else A.optimize()
        assert layout in ("csr", "ell", type(result.storage()[1]).__name__.lower())
        return result.T if transposed else result

    def function(values, x, backend=None):
        return sx.sparse.spmv(matrix().with_values(values), x, kernel=kernel, backend=backend)

    def reference(values, x):
        dense = jnp.zeros(pattern.shape, values.dtype).at[rows, columns].set(values.ravel()[slots])
        return (dense.T if transposed else dense) @ x

    shapes = A.values.shape, (pattern.shape[not transposed],) + (() if width is None else (width,))
    return Case(f"sparse-{name}", function, reference, shapes, (0.3, 1.0))


def edges(name, pattern, heads, dim):
    """Attention along a graph's edges, and then the sum and the maximum over each node's neighbours."""
    A = sx.sparse.CSR.from_dense(pattern)

    def function(queries, x, backend=None):
        weights = sx.sparse.softmax(sx.sparse.sddmm(A, queries, x, backend=backend), backend=backend)
        return sum(sx.sparse.aggregate(weights, x, reduction, backend=backend) for reduction in ("sum", "max"))

    def reference(queries, x):
        is_edge = pattern[:, :, None]
        weights = jax.nn.softmax(jnp.where(is_edge, jnp.einsum("ihd,jhd->ijh", queries, x), -1e30), axis=1) * is_edge
        terms = weights[..., None] * x[None]
        largest = jnp.where(is_edge[..., None], terms, -1e30).max(1)
        return terms.sum(1) + jnp.where(pattern.any(1)[:, None, None], largest, 0)

    shapes = [(nodes, heads, dim) for nodes in pattern.shape]
    return Case(f"edges-{name}", function, reference, tuple(shapes), (0.5, 1.0), ("float32",))


_SKEWED = random_mask(333, 201, share=np.linspace(-0.5, 1, 333)[:, None] ** 5)
_SKEWED[7] = True
_BANDED = (abs(np.arange(301)[:, None] - np.arange(290)) < 4) & random_mask(301, 290, share=0.9)
_EVEN = np.random.default_rng(3).random((301, 290)).argsort() < 20
_EVEN[::7, :20] = False
_SCATTERED = random_mask(301, 290, share=0.01)
_SCATTERED[::100, ::5] = True  # With these long rows, sliced ELL would be mostly padding.

SMALL = [
    sparse("small", random_mask(4, 5, share=0.4)),
]

TYPICAL = [
    sparse("vector", _SKEWED, kernel="vector_csr"),
    sparse("matrix", _SKEWED, width=19),
    sparse("diagonals", _BANDED, "diagonals"),
    edges("ragged", _SKEWED, heads=2, dim=5),
]

EDGES = [
    sparse("scalar", _SKEWED, kernel="scalar_csr"),
    sparse("merge-path", random_mask(3, 40000) | (np.arange(3) == 1)[:, None], kernel="merge_path"),
    sparse("transposed", random_mask(500, 300), transposed=True),
    sparse("wide-matrix", _SKEWED, width=150, transposed=True),
    sparse("one-column", _SKEWED, width=1),
    sparse("ell", _SKEWED, "ell"),
    sparse("ell-matrix", _SKEWED, "ell", width=3),
    sparse("diagonals-matrix", _BANDED, "diagonals", width=3),
    sparse("slices", _EVEN, "slices"),
    sparse("slices-matrix", _EVEN, "slices", width=3),
    sparse("tiles", _SCATTERED, "tiles"),
    sparse("tiles-matrix", _SCATTERED, "tiles", width=3),
    sparse("no-entries", np.zeros((3, 3), bool)),
    sparse("no-rows", np.zeros((0, 3), bool)),
    sparse("no-columns", np.zeros((3, 0), bool), "ell"),
    sparse("no-width", _SKEWED, width=0),
]
