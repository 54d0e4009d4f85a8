"""PageRank (Page et al. 1999) as one compiled loop, differentiated at its fixed point.

>>> from sneppx_jax.sparse import CSR
>>> A = CSR.from_coo([0, 1, 2], [1, 2, 1], [1.0, 1.0, 1.0], shape=(3, 3))
>>> [round(rank, 3) for rank in pagerank(A).ranks.tolist()]
[0.05, 0.486, 0.464]
"""

from __future__ import annotations

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax._core.checks import check_int, check_range, known
from sneppx_jax._core.display import brief_repr
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.failures import ConvergenceWarning
from sneppx_jax.sparse.matrix import SparseMatrix, check_matrix, matmul
from sneppx_jax.sparse.power_iteration import Limits, Walk, stationary_ranks
from sneppx_jax.sparse.rescaling import can_be_extreme, largest_moderate, with_moderate_rows
from sneppx_jax.sparse.values import as_array
from sneppx_kernels.runtime.dispatch import BackendName, check_backend


@brief_repr
class PageRank(NamedTuple):
    """The ranks, and how the iteration ended."""

    ranks: Float[Array, " nodes"]  # They sum to 1.
    iterations: Int[Array, ""]
    residual: Float[Array, ""]  # The L1 change of the last iteration.
    converged: Bool[Array, ""]


def pagerank(
    A: SparseMatrix,
    *,
    damping: ArrayLike = 0.85,
    tolerance: ArrayLike = 1e-6,
    max_iterations: int = 100,
    personalization: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> PageRank:
    """Rank the nodes of the graph in which `A[i, j]` is the weight of the edge from i to j.

    A walker follows an edge with probability `damping`, and otherwise, or from a node without edges, jumps to
    a node drawn from `personalization` (by default uniform). The loop stops when the L1 change is at most
    `tolerance`. If it runs out of iterations it gives a `ConvergenceWarning`, also under `jit`.

    The ranks are differentiable in the weights, `damping` and `personalization`. A negative or non-finite
    weight raises; if it is traced, the ranks are NaN and the result is not converged.

    Args:
        A: A square matrix of weights.
        damping: The probability of following an edge.
        tolerance: The L1 change of the ranks at which to stop.
        max_iterations: The most iterations to take.
        personalization: A weight for each node, as the target of a jump. Only their ratios matter.
    """
    check_matrix(A)
    nodes = A.shape[0]
    if nodes != A.shape[1] or nodes == 0:
        raise ValueError(f"A must be square, with at least one node; got shape {A.shape}")
    if jnp.issubdtype(A.dtype, jnp.complexfloating):
        raise TypeError(f"A must have real weights, got {A.dtype}")
    check_range(0, 1, **known(damping=damping))
    check_range(0, open_low=True, **known(tolerance=tolerance))
    check_int(1, **known(max_iterations=max_iterations))
    check_range(1, 2**31, **known(max_iterations=max_iterations))
    check_backend(backend)
    if personalization is not None:
        personalization = _checked_personalization(as_array(personalization), nodes)
    _check_weights(A)
    return _pagerank(A, damping, tolerance, max_iterations, personalization, _may_need_rescaling(A), backend)


def top_nodes(A: CSR, ids: np.ndarray, top: int = 10, **options: Any) -> list[tuple[int | str, float]]:
    """The ids and ranks of the `top` nodes by `pagerank(A, **options)`. It raises if that does not converge.

    Args:
        A: The graph, as from `read_graph`.
        ids: The name of each node.
        top: How many nodes to return.
        **options: Keywords of `pagerank`.
    """
    check_int(1, top=top)
    if np.shape(ids) != A.shape[:1]:
        raise ValueError(f"ids must have shape {A.shape[:1]}, one for each node; got {np.shape(ids)}")
    if A.dtype.kind == "c":
        raise ValueError(f"PageRank's weights must be real, got {A.dtype}")
    if (edge := _unusable_edge(A)) is not None:
        source, target = ids[[edge.source, edge.target]].tolist()
        raise ValueError(
            f"the edge from {source!r} to {target!r} has weight {edge.weight:g}; "
            "PageRank's weights must be finite and not negative"
        )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = jax.block_until_ready(pagerank(A, **options))
    if not result.converged:
        raise ValueError(
            f"PageRank did not converge: after {result.iterations} iterations the change is {result.residual:.3g}; "
            "raise max_iterations (--max-iterations) or tolerance (--tolerance)"
        )
    ranks = np.asarray(result.ranks)
    order = np.argsort(-ranks, kind="stable")[:top]
    return list(zip(ids[order].tolist(), ranks[order].tolist(), strict=True))


class _Edge(NamedTuple):
    source: int
    target: int
    weight: float


def _unusable(x: np.ndarray | Array) -> np.ndarray | Array:
    return ~((x >= 0) & (x < np.inf))


def _checked_personalization(p: np.ndarray | Array, nodes: int) -> Array:
    if p.shape != (nodes,) or jnp.iscomplexobj(p):
        raise ValueError(f"personalization must be real, with shape {(nodes,)}; got {p.dtype} {p.shape}")
    if isinstance(p, jax.core.Tracer):
        return p
    given = np.asarray(p, np.float64)
    if (bad := _unusable(given)).any():
        raise ValueError(f"personalization[{bad.argmax()}] is {given[bad][0]}; it must be finite and not negative")
    if not given.any():
        raise ValueError("personalization is all zero; give some node a positive weight")
    return jnp.asarray(given / given.max())  # Only the ratios matter, and they fit any dtype.


def _weights_on_host(A: SparseMatrix) -> np.ndarray | None:
    """The stored weights for NumPy, which checks them fastest. None if they are traced or would have to be gathered."""
    stored, _ = A.storage()
    return None if A._is_traced() or not getattr(stored, "is_fully_replicated", True) else np.asarray(stored)


def _unusable_edge(A: SparseMatrix) -> _Edge | None:
    """The first edge whose weight is negative or not finite."""
    weights = _weights_on_host(A)
    suspects = A.storage()[0] if weights is None else np.array([weights.min(initial=0), weights.max(initial=0)])
    with jax.ensure_compile_time_eval():
        if not _unusable(suspects).any():
            return None
    sources, targets, weights = map(np.asarray, A.entries())
    unusable = np.flatnonzero(_unusable(weights))
    return _Edge(sources[unusable[0]], targets[unusable[0]], weights[unusable[0]]) if len(unusable) else None


def _check_weights(A: SparseMatrix) -> None:
    if not A._is_traced() and (edge := _unusable_edge(A)) is not None:
        raise ValueError(f"A[{edge.source}, {edge.target}] is {edge.weight}; weights must be finite and not negative")


def _may_need_rescaling(A: SparseMatrix) -> bool:
    """Known weights of a moderate size spare the program its rescaling."""
    if not can_be_extreme(A.dtype) or A.nnz == 0:
        return False
    weights = _weights_on_host(A)
    if weights is None:
        return True
    limit = largest_moderate(A.dtype)
    smallest = weights.min()
    if smallest == 0:  # Only then is the slower search for the smallest positive weight needed.
        smallest = weights.min(where=weights > 0, initial=1)
    return bool(smallest < 1 / limit or weights.max() > limit)


@functools.partial(jax.jit, static_argnames=("rescale", "backend"))
def _pagerank(
    A: SparseMatrix,
    damping: Array,
    tolerance: Array,
    max_iterations: Array,
    personalization: Array | None,
    rescale: bool,
    backend: BackendName | None,
) -> PageRank:
    is_floating = jnp.issubdtype(A.dtype, jnp.floating)
    dtype = jnp.promote_types(A.dtype, jnp.float32) if is_floating else jnp.result_type(float)
    damping = damping.astype(dtype)
    ones = jnp.ones(A.shape[0], dtype)

    jump = ones if personalization is None else personalization.astype(dtype)
    bad_input = _unusable(A.storage()[0]).any() | _unusable(jump).any() | _unusable(damping) | (damping >= 1)
    jump = jnp.where(bad_input, jnp.nan, 1) * _normalized(jump)

    if rescale:
        A = with_moderate_rows(A, backend)
    out_weights = matmul(A, ones, backend=backend, precise=True)
    is_dangling = out_weights == 0
    walk = Walk(A, jnp.where(is_dangling, 0, 1 / jnp.where(is_dangling, 1, out_weights)), damping, jump)
    ranks, (iterations, residual) = stationary_ranks(walk, Limits(tolerance, max_iterations), backend)
    residual = lax.stop_gradient(residual)
    return PageRank(ranks, iterations, residual, residual <= tolerance)


def _normalized(weights: Array) -> Array:
    """Weights that sum to 1. They are scaled first, so that the sum cannot overflow."""
    root = jnp.sqrt(lax.stop_gradient(weights.max()))  # XLA divides by way of a reciprocal, which could underflow.
    scaled = lax.optimization_barrier(weights / root) / root
    return scaled / scaled.sum()
