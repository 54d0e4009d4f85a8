"""Algebraic multigrid by smoothed aggregation (Vaněk, Mandel and Brezina 1996), as a preconditioner."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from sneppx_jax._core.display import brief_repr
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.matrix import SparseMatrix, check_matrix

COARSEST = 200
"""A level with at most this many unknowns is solved by its dense pseudo-inverse."""

STRONG = 0.25
"""A connection is strong if it has this share of the largest in its row."""

MOST_GROWTH = 16
"""Smoothing is left out if it would multiply a level's work by more than this, as it does around hubs."""

POWER_ITERATIONS = 15


class _Level(NamedTuple):
    matrix: SparseMatrix
    relaxation: Array  # The damped inverse of the diagonal.
    prolongation: SparseMatrix
    restriction: SparseMatrix  # Its transpose, stored for a fast product.


@brief_repr
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Multigrid:
    """`M @ r` is one V-cycle, which comes near to solving `A @ x = r`. It is a pytree, so pass it through `jit`.

    It suits scalar diffusion: Poisson problems on any mesh, and graph Laplacians. One that was built for a matrix
    also serves for others near it, as in an inverse problem.

    Attributes:
        levels: The grids, from the finest down.
        coarsest_inverse: The dense inverse on the coarsest grid.
    """

    levels: tuple[_Level, ...]
    coarsest_inverse: Array

    @classmethod
    def from_matrix(cls, A: SparseMatrix) -> "Multigrid":
        """Build the levels on the host, from a real matrix with no zero on its diagonal.

        Args:
            A: A square matrix, which is not traced.
        """
        check_matrix(A)
        if A._is_traced():
            raise TypeError("A is traced; build Multigrid.from_matrix(A) outside jit and grad, and pass that to solve")
        if A.shape[0] != A.shape[1] or A.dtype.kind == "c":
            raise ValueError(f"multigrid needs a real, square matrix; got {A.dtype} {A.shape}")
        dtype = jnp.promote_types(jnp.result_type(A.dtype, 1.0), jnp.float32)

        def on_device(m: scipy.sparse.sparray) -> SparseMatrix:
            return CSR.from_scipy(m.astype(dtype)).optimize()

        levels = []
        with jax.ensure_compile_time_eval():
            m = A.to_scipy().astype(np.float64)
            if not (np.isfinite(m.data).all() and m.diagonal().all()):
                raise ValueError(
                    "multigrid needs finite values and no zero on the diagonal; use preconditioner='jacobi'"
                )
            while m.shape[0] > COARSEST:
                relaxation = _relaxation(m)
                prolongation = _prolongation(m, relaxation)
                restriction = prolongation.T.tocsr()
                levels.append(
                    _Level(
                        on_device(m), jnp.asarray(relaxation, dtype), on_device(prolongation), on_device(restriction)
                    )
                )
                m = restriction @ (m @ prolongation)
            inverse = _pseudo_inverse(m.toarray(), float(jnp.finfo(dtype).eps))
            return cls(tuple(levels), jnp.asarray(inverse, dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.levels[0].matrix if self.levels else self.coarsest_inverse).shape

    @property
    def T(self) -> "Multigrid":
        levels = tuple(level._replace(matrix=level.matrix.T) for level in self.levels)
        return Multigrid(levels, self.coarsest_inverse.T)

    def __matmul__(self, r: Array) -> Array:
        if jnp.shape(r) != self.shape[:1]:
            raise ValueError(f"r must have shape {self.shape[:1]}, got {jnp.shape(r)}; vmap takes several vectors")
        if not self.levels:
            return jnp.matmul(self.coarsest_inverse, r, precision=lax.Precision.HIGHEST)
        A, relaxation, prolongation, restriction = self.levels[0]
        coarser = Multigrid(self.levels[1:], self.coarsest_inverse)
        x = relaxation * r
        x += prolongation @ (coarser @ (restriction @ (r - A @ x)))
        return x + relaxation * (r - A @ x)


def _inverse_or_zero(x: np.ndarray) -> np.ndarray:
    return np.divide(1, x, out=np.zeros_like(x), where=x != 0)


def _relaxation(m: scipy.sparse.csr_array) -> np.ndarray:
    """Jacobi's, damped by 4/3 over the spectral radius, which the power method estimates."""
    inverse_diagonal = _inverse_or_zero(m.diagonal())
    x = np.random.default_rng(0).standard_normal(m.shape[0])
    for _ in range(POWER_ITERATIONS):
        x = inverse_diagonal * (m @ (x / max(np.linalg.norm(x), 1)))
    return 4 / 3 / max(float(np.linalg.norm(x)), 1) * inverse_diagonal


def _prolongation(m: scipy.sparse.csr_array, relaxation: np.ndarray) -> scipy.sparse.csr_array:
    """Each group of strongly connected unknowns is one coarse unknown. Its indicator is smoothed by a Jacobi step."""
    from sneppx_kernels.spmv.coarsening import find_groups  # It imports Numba.

    groups = find_groups(m.indptr, m.indices, m.data, STRONG)
    members = np.flatnonzero(groups >= 0).astype(np.int32)
    shape = len(groups), groups.max() + 1
    indicators = scipy.sparse.csr_array((np.ones(len(members)), (members, groups[members])), shape)
    smoothed = indicators - scipy.sparse.diags_array(relaxation) @ (m @ indicators)
    work = np.diff(smoothed.indptr)[m.indices].sum(dtype=np.int64)
    return smoothed if work <= MOST_GROWTH * m.nnz else indicators


def _pseudo_inverse(dense: np.ndarray, eps: float) -> np.ndarray:
    """After scaling to a unit diagonal, so that only what is singular up to rounding is left out."""
    scales = _inverse_or_zero(np.sqrt(abs(dense.diagonal())))
    scaling = np.outer(scales, scales)
    return np.linalg.pinv(dense * scaling, rtol=8 * eps) * scaling
