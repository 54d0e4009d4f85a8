"""PageRank (Page et al. 1999) as one compiled loop, differentiated at its fixed point.

>>> from sneppx_jax.sparse import CSR
>>> A = CSR.from_coo([0, 1, 2], [1, 2, 1], [1.0, 1.0, 1.0], shape=(3, 3))
>>> [round(rank, 3) for rank in pagerank(A).ranks.tolist()]
[0.05, 0.486, 0.464]
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax._checks import check_int, check_range, known
from sneppx_jax._numerics import in_any_example
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.matrix import SparseMatrix, check_matrix
from sneppx_kernels.runtime.dispatch import BackendName, check_backend


class ConvergenceWarning(RuntimeWarning):
    """PageRank, or a derivative of it, stopped before it reached its tolerance."""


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
        personalization = _checked_personalization(jnp.asarray(personalization), nodes)
    _check_weights(A)
    return _pagerank(A, damping, tolerance, max_iterations, personalization, backend)


def top_nodes(A: CSR, ids: np.ndarray, top: int = 10, **options: Any) -> list[tuple[int | str, float]]:
    """The ids and ranks of the `top` nodes by `pagerank(A, **options)`. It raises if that does not converge."""
    check_int(1, top=top)
    if np.shape(ids) != A.shape[:1]:
        raise ValueError(f"ids must have shape {A.shape[:1]}, one for each node; got {np.shape(ids)}")
    if A.dtype.kind == "c":
        raise ValueError(f"PageRank's weights must be real, got {A.dtype}")
    weights = np.asarray(A.values)
    if (bad := _unusable(weights)).any():
        source, target = ids[[np.asarray(ends)[bad][0] for ends in A.entries()[:2]]].tolist()
        raise ValueError(
            f"the edge from {source!r} to {target!r} has weight {weights[bad][0]:g}; "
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


def _unusable(x: Any) -> Any:
    return ~((x >= 0) & (x < np.inf))


def _checked_personalization(p: Array, nodes: int) -> Array:
    if p.shape != (nodes,) or jnp.iscomplexobj(p):
        raise ValueError(f"personalization must be real, with shape {(nodes,)}; got {p.dtype} {p.shape}")
    if not isinstance(p, jax.core.Tracer):
        given = np.asarray(p)
        if (bad := _unusable(given)).any():
            raise ValueError(f"personalization[{bad.argmax()}] is {given[bad][0]}; it must be finite and not negative")
        if not given.any():
            raise ValueError("personalization is all zero; give some node a positive weight")
    return p


def _check_weights(A: SparseMatrix) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(A)):
        return
    stored: Any = A.storage()[0]
    if getattr(stored, "is_fully_replicated", True):  # NumPy is faster, but would gather a sharded matrix.
        stored = np.array([np.asarray(stored).min(initial=0), np.asarray(stored).max(initial=0)])
    if _unusable(stored).any():
        rows, columns, weights = map(np.asarray, A.entries())
        for at in np.flatnonzero(_unusable(weights))[:1]:
            raise ValueError(f"A[{rows[at]}, {columns[at]}] is {weights[at]}; weights must be finite and not negative")


@functools.partial(jax.jit, static_argnames="backend")
def _pagerank(
    A: SparseMatrix, damping: Array, tolerance: Array, limit: Array, personalization: Array | None, backend: Any
) -> PageRank:
    dtype = jnp.promote_types(A.dtype, jnp.float32) if jnp.issubdtype(A.dtype, jnp.floating) else jnp.result_type(float)
    ones, damping = jnp.ones(A.shape[0], dtype), damping.astype(dtype)
    jump = ones if personalization is None else personalization.astype(dtype)
    degrees = A.multiply(ones, strategy="precise", backend=backend)
    bad = _unusable(A.storage()[0]).any() | _unusable(degrees).any() | _unusable(jump).any() | _unusable(damping)
    jump = jnp.where(bad | (damping >= 1), jnp.nan, 1) * jump / lax.stop_gradient(jump.max())
    jump /= jump.sum()
    shares = jnp.where(degrees > 0, damping / jnp.where(degrees > 0, degrees, 1), 0)

    def system(ranks: Array) -> Array:
        """Ranks solve `ranks = jump + flow - sum(flow) * jump`: all that does not flow along an edge jumps."""
        flow = A.multiply(shares * ranks, transposed=True, strategy="precise", backend=backend)
        return ranks - (flow - flow.sum() * jump)

    solve = functools.partial(_iterate, tolerance=tolerance, limit=limit)
    ranks, (iterations, residual) = lax.custom_linear_solve(system, jump, solve, solve, has_aux=True)
    residual = lax.stop_gradient(residual)
    return PageRank(ranks, iterations, residual, residual <= tolerance)


def _iterate(system: Callable[[Array], Array], b: Array, *, tolerance: Array, limit: Array) -> tuple[Array, Any]:
    """Solve `system(x) = b`. This is the power iteration written in its changes, which shrink despite rounding."""

    def step(state: Any) -> Any:
        x, change, count, _ = state
        change -= system(change)
        x += change
        size = jnp.abs(x).sum()
        return x, change, count + 1, jnp.abs(change).sum() / jnp.where(size == 0, 1, size)

    start = b, b, jnp.int32(0), jnp.array(jnp.inf, b.dtype)
    x, _, count, residual = lax.while_loop(lambda state: (state[3] > tolerance) & (state[2] < limit), step, start)
    # Every result waits for the warning. A callback with a declared effect would slow all calls down, converged or not.
    nothing = jnp.zeros((), x.dtype)
    warn = functools.partial(jax.pure_callback, _warn, nothing, count, residual, tolerance, vmap_method="sequential")
    zero = lax.cond(in_any_example(~(residual <= tolerance)), warn, lambda: nothing)
    return x + zero, (count + zero.astype(count.dtype), residual + zero)


def _warn(count: Array, residual: Array, tolerance: Array) -> np.ndarray:
    if not np.asarray(residual) <= np.asarray(tolerance):
        cause = "a weight is negative or not finite" if np.isnan(residual) else "raise max_iterations"
        message = f"PageRank did not converge: after {count} iterations the change is {float(residual):.3g}; {cause}"
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
    return np.zeros((), residual.dtype)
