"""The loop of PageRank: for one vector, or under `vmap` for all of them side by side.

The iteration is written in its changes, which shrink despite rounding.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sneppx_jax.sparse.failures import ConvergenceWarning, report_if
from sneppx_jax.sparse.matrix import SparseMatrix, matmul
from sneppx_jax.sparse.sharded import RowSharded
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.spmv.edges import rules as edges
from sneppx_kernels.spmv.layouts import Rows

VECTORS = 8
"""Vectors side by side are padded to a multiple of this."""


class Walk(NamedTuple):
    A: SparseMatrix
    share_per_weight: Array  # For each node, 1 over the weight of its edges, or 0 without any.
    damping: Array
    jump: Array  # It sums to 1.


class Limits(NamedTuple):
    tolerance: Array
    max_iterations: Array


class _State(NamedTuple):
    x: Array
    change: Array
    iterations: Array
    residual: Array

    def is_unfinished(self, limits: Limits) -> Array:
        return (self.residual > limits.tolerance) & (self.iterations < limits.max_iterations)


Solution = tuple[Array, tuple[Array, Array]]
"""A vector, with the iterations that it took and the last relative change."""


def stationary_ranks(walk: Walk, limits: Limits, backend: BackendName | None) -> Solution:
    """The ranks, with the derivatives of the fixed point."""

    def solve(_: object, b: Array) -> Solution:
        return _warn_unless_converged(_forward_solver(backend)(walk, limits, b), limits)

    def solve_transposed(system: Callable[[Array], Array], b: Array) -> Solution:
        return _warn_unless_converged(_iterate(system, limits, b), limits)

    system = functools.partial(_system, walk, backend=backend)
    return lax.custom_linear_solve(system, walk.jump, solve, solve_transposed, has_aux=True)


def _system(walk: Walk, ranks: Array, backend: BackendName | None) -> Array:
    """Ranks solve `ranks = jump + flow - sum(flow) * jump`: all that does not flow along an edge jumps."""
    flow = matmul(walk.A.T, walk.damping * walk.share_per_weight * ranks, backend=backend, precise=True)
    return ranks - (flow - flow.sum() * walk.jump)


def _relative(change_norm: Array, norm: Array) -> Array:
    return change_norm / jnp.where(norm == 0, 1, norm)


def _iterate(system: Callable[[Array], Array], limits: Limits, b: Array) -> Solution:
    """Solve `system(x) = b`."""

    def step(state: _State) -> _State:
        change = state.change - system(state.change)
        x = state.x + change
        return _State(x, change, state.iterations + 1, _relative(abs(change).sum(), abs(x).sum()))

    start = _State(x=b, change=b, iterations=jnp.int32(0), residual=jnp.array(jnp.inf, b.dtype))
    end = lax.while_loop(lambda state: state.is_unfinished(limits), step, start)
    return end.x, (end.iterations, end.residual)


def _forward_solver(backend: BackendName | None) -> Callable[[Walk, Limits, Array], Solution]:
    """A solver for one `b`. Under `vmap`, JAX calls `solve_many` in its place."""

    def solve_one(walk: Walk, limits: Limits, b: Array) -> Solution:
        return _iterate(functools.partial(_system, walk, backend=backend), limits, b)

    solver = jax.custom_batching.custom_vmap(solve_one)

    @solver.def_vmap
    def solve_many(count: int, is_mapped: list, walk: Walk, limits: Limits, b: Array) -> tuple[Solution, object]:
        mapped_walk, _, b_is_mapped = is_mapped
        graph_is_mapped = any(jax.tree.leaves((mapped_walk.A, mapped_walk.share_per_weight)))
        is_sharded = isinstance(walk.A, RowSharded) or isinstance(walk.A.T, RowSharded)
        is_sharded |= b_is_mapped and sharding.possible_shards(b) > 1
        if graph_is_mapped or is_sharded or backend not in (None, "cpu", "xla") or 0 in (count, walk.A.nnz):
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, is_mapped)
            solution = jax.vmap(solve_one, axes)(walk, limits, b)
        else:
            solution = _iterate_side_by_side(walk, limits, b, count, backend)
        results_are_mapped = jax.tree.map(lambda _: True, solution)
        return solution, results_are_mapped

    return solver


def _iterate_side_by_side(walk: Walk, limits: Limits, b: Array, count: int, backend: BackendName | None) -> Solution:
    """`count` systems on one graph. The vectors are columns, so that each edge moves all of them at once."""
    nodes = walk.A.shape[0]
    width = -(-count // VECTORS) * VECTORS

    def as_columns(x: Array, *shape: int) -> Array:
        examples = jnp.broadcast_to(x, (count, *shape))
        return jnp.pad(examples.T, [(0, 0)] * len(shape) + [(0, width - count)])

    weights, sources, row_ptrs, _ = walk.A.T._compressed()
    incoming = Rows(row_ptrs, sources)
    shares = weights.astype(b.dtype) * walk.share_per_weight[sources]
    has_edges = (walk.share_per_weight != 0).astype(b.dtype)
    jump = as_columns(walk.jump, nodes)
    damping = as_columns(walk.damping)
    limits = Limits(*map(as_columns, limits))  # The padding gets no iterations.

    def step(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        state, flowing = carry
        is_active = state.is_unfinished(limits)
        own_damping = jnp.where(is_active, damping, 0)  # A finished vector changes no more.
        change, x, sums = edges.rank_step(
            shares, incoming, state.change, state.x, jump, has_edges, own_damping, flowing, backend=backend
        )
        change_norm, norm, flowing = sums
        residual = jnp.where(is_active, _relative(change_norm, norm), state.residual)
        return _State(x, change, state.iterations + is_active, residual), flowing

    first = as_columns(b, nodes)
    start = _State(first, first, jnp.zeros(width, jnp.int32), jnp.full(width, jnp.inf, b.dtype))
    flowing = as_columns((b * jnp.broadcast_to(has_edges, b.shape)).sum(-1))
    # With two steps in the body, each writes where the other read, and XLA copies nothing.
    end, _ = lax.while_loop(
        lambda carry: carry[0].is_unfinished(limits).any(), lambda carry: step(step(carry)), (start, flowing)
    )
    return end.x.T[:count], (end.iterations[:count], end.residual[:count])


def _warn_unless_converged(solution: Solution, limits: Limits) -> Solution:
    _, (iterations, residual) = solution
    zero = report_if(~(residual <= limits.tolerance), _warn, iterations, residual)
    return jax.tree.map(lambda result: result + zero.astype(result.dtype), solution)


def _warn(iterations: np.ndarray, change: np.ndarray) -> None:
    cause = "a weight is negative or not finite" if np.isnan(change) else "raise max_iterations"
    message = f"PageRank did not converge: after {iterations} iterations the change is {change:.3g}; {cause}"
    warnings.warn(message, ConvergenceWarning, stacklevel=1)
