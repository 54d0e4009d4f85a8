"""Solve a sparse linear system, with the derivatives of its exact solution.

>>> from sneppx_jax.sparse import diags
>>> A = diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(3, 3))
>>> solve(A, jnp.ones(3), method="cg").round(4).tolist()
[1.5, 2.0, 1.5]
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from sneppx_jax._core.checks import check_choice, check_int, check_int32, check_range, known
from sneppx_jax._core.display import brief_repr
from sneppx_jax.sparse import krylov
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.failures import ConvergenceWarning, report_if
from sneppx_jax.sparse.matrix import SparseMatrix, check_matrix
from sneppx_jax.sparse.multigrid import Multigrid
from sneppx_kernels.runtime.dispatch import is_on_cpu

Method = Literal["cg", "bicgstab", "gmres"]
Preconditioner = Literal["jacobi", "multigrid"] | Multigrid | SparseMatrix | None

ROUNDING_ALLOWANCE = 1000
"""Under the default tolerance, a residual that is only rounding error is accepted up to this many times as large."""

WORTH_OPTIMIZING = 1 << 20
"""From this many entries on, a solve without multigrid is usually long enough to pay for `A.optimize()`."""


@brief_repr
class Solution(NamedTuple):
    """A solution, and how the iteration ended. With several right-hand sides, each has its own count and residual."""

    x: Array
    iterations: Array
    residual: Array  # The norm of `b - A @ x` over that of `b`.
    converged: Array


class _Settings(NamedTuple):
    method: Method
    restart: int
    jacobi: bool


def solve(
    A: SparseMatrix,
    b: ArrayLike,
    *,
    method: Method = "bicgstab",
    preconditioner: Preconditioner = "jacobi",
    tolerance: ArrayLike | None = None,
    max_iterations: int | None = None,
    restart: int = 30,
    x0: ArrayLike | None = None,
    return_info: bool = False,
) -> Array | Solution:
    """The `x` with `A @ x = b`, for a vector `b` or for each column of a matrix.

    The residual is computed anew from `x`. If it is too large, also in a derivative or under `jit`, you get a
    `ConvergenceWarning` and the best `x` that was checked. Derivatives in `b` and in the values take one more solve.

    Args:
        A: A square matrix.
        b: The right-hand side, or a column for each of several.
        method: "cg" for a symmetric positive definite matrix; "bicgstab" or "gmres" for any.
        preconditioner: "jacobi", None, a `Multigrid`, or a sparse matrix near the inverse of `A`. "multigrid" builds
            one from `A`, which must then not be traced.
        tolerance: The largest residual, relative to `b`. By default it is 1e-6, or 1e-10 in float64, and up to
            1,000 times that where the rest is the rounding error of `A @ x`.
        max_iterations: By default 10 for each unknown, and at least 1,000.
        restart: The iterations in a cycle of GMRES, each of which keeps a vector.
        x0: A guess, in the shape of `b`.
        return_info: Return a `Solution`.
    """
    check_matrix(A)
    unknowns = A.shape[0]
    if unknowns != A.shape[1] or unknowns == 0:
        raise ValueError(f"A must be square and not empty, got shape {A.shape}; for least squares, solve with A.T @ A")
    b = jnp.asarray(check_int32("b", b))
    if b.ndim not in (1, 2) or len(b) != unknowns:
        raise ValueError(f"b must have shape [{unknowns}] or [{unknowns}, columns], got {b.shape}")
    if x0 is not None and np.shape(x0) != b.shape:
        raise ValueError(f"x0 must have the shape of b, {b.shape}; got {np.shape(x0)}")
    check_choice(get_args(Method), method=method)
    if tolerance is not None:
        check_range(0, open_low=True, **known(tolerance=tolerance))
    if max_iterations is None:
        max_iterations = min(max(10 * unknowns, 1000), 2**31 - 1)
    check_int(1, restart=restart, **known(max_iterations=max_iterations))
    check_range(1, 2**31, **known(max_iterations=max_iterations))

    inverse = _approximate_inverse(A, preconditioner)
    if isinstance(A, CSR) and A._is_exact() and A.nnz >= WORTH_OPTIMIZING and inverse is None and is_on_cpu():
        A = A.optimize()
    settings = _Settings(method, min(restart, unknowns), jacobi=inverse is None and preconditioner is not None)
    solution = _solve(A, b, None if x0 is None else jnp.asarray(x0), inverse, tolerance, max_iterations, settings)
    return solution if return_info else solution.x


def _approximate_inverse(A: SparseMatrix, preconditioner: Preconditioner) -> Multigrid | SparseMatrix | None:
    if not isinstance(preconditioner, Multigrid | SparseMatrix):
        if not isinstance(preconditioner, str | None):
            raise TypeError(f"preconditioner must be a name, a Multigrid or a sparse matrix, got {preconditioner!r}")
        check_choice((None, "jacobi", "multigrid"), preconditioner=preconditioner)
        return Multigrid.from_matrix(A) if preconditioner == "multigrid" else None
    if preconditioner.shape != A.shape:
        raise ValueError(f"preconditioner must have the shape of A, {A.shape}; got {preconditioner.shape}")
    return preconditioner


@functools.partial(jax.jit, static_argnames="settings")
def _solve(
    A: SparseMatrix,
    b: Array,
    x0: Array | None,
    inverse: Multigrid | SparseMatrix | None,
    tolerance: Array | None,
    max_iterations: Array,
    settings: _Settings,
) -> Solution:
    dtype = jnp.promote_types(jnp.result_type(A.dtype, b, 1.0), jnp.float32)
    if A.dtype != dtype:
        A = A.astype(dtype)
    scales = None
    if settings.jacobi:
        diagonal = lax.stop_gradient(A.diagonal())
        scales = 1 / jnp.where(diagonal == 0, 1, diagonal)

    methods: dict[Method, krylov.Method] = {
        "cg": functools.partial(krylov.cg, scales=scales),
        "bicgstab": krylov.bicgstab,
        "gmres": functools.partial(krylov.gmres, restart=settings.restart),
    }

    def precondition(transposed: bool, r: Array) -> Array:
        if inverse is not None:
            return ((inverse.T if transposed else inverse) @ r).astype(dtype)
        return r if scales is None else scales * r

    def run(transposed: bool, guess: Array | None, _: object, b: Array) -> tuple[Array, list[Array]]:
        matrix = A.T if transposed else A
        own_precondition = functools.partial(precondition, transposed)
        method = functools.partial(methods[settings.method], matrix.__matmul__, own_precondition)
        x, *info = _iterate(matrix, method, b, guess, tolerance, max_iterations, settings.method)
        return x, info

    def for_vector(b: Array, guess: Array | None) -> Solution:
        forward = functools.partial(run, False, guess)
        backward = functools.partial(run, True, None)
        x, info = lax.custom_linear_solve(A.__matmul__, b.astype(dtype), forward, backward, has_aux=True)
        return Solution(x, *lax.stop_gradient(info))

    if b.ndim == 1:
        return for_vector(b, x0)
    solutions = jax.vmap(for_vector, in_axes=1)(b, x0)
    return solutions._replace(x=solutions.x.T)


def _safe_norm(x: Array) -> Array:
    """The Euclidean norm, also where the squares would overflow or underflow."""
    largest = abs(x).max()
    return largest * krylov.norm(krylov.divide(x, largest))


class _Round(NamedTuple):
    x: Array
    r: Array
    residual: Array
    iterations: Array
    has_improved: Array


def _iterate(
    A: SparseMatrix,
    method: Callable[[Array, Array, Array], tuple[Array, Array]],
    b: Array,
    x0: Array | None,
    tolerance: Array | None,
    max_iterations: Array,
    name: Method,
) -> Solution:
    """A method's own residual drifts from the true one. So it starts again from that, for as long as this helps."""
    limits = jnp.finfo(b.dtype)
    b_norm = _safe_norm(b)
    target = b_norm * ((1e-6 if limits.bits == 32 else 1e-10) if tolerance is None else tolerance)
    target = target.astype(b_norm.dtype)

    def has_converged(state: _Round) -> Array:
        if tolerance is not None:
            return state.residual <= target
        rounding = limits.eps * _safe_norm(abs(A) @ abs(state.x))
        return state.residual <= jnp.clip(rounding, target, ROUNDING_ALLOWANCE * target)

    def is_unfinished(state: _Round) -> Array:
        return ~has_converged(state) & state.has_improved & (state.iterations < max_iterations)

    def checked(x: Array, iterations: Array) -> _Round:
        r = b - A @ x
        return _Round(x, r, _safe_norm(r), iterations, jnp.bool(True))

    def one_round(state: _Round) -> _Round:
        size = state.residual
        # Half the target leaves room for the drift.
        own_target = jnp.maximum(target / size / 2, limits.eps)
        remaining = max_iterations - state.iterations
        step, iterations = method(state.r / size, own_target, remaining)
        new = checked(state.x + size * step, state.iterations + iterations)
        old = state._replace(iterations=new.iterations, has_improved=jnp.bool(False))
        return jax.tree.map(functools.partial(jnp.where, new.residual < size), new, old)

    start = jnp.zeros_like(b) if x0 is None else _best_multiple(A, x0.astype(b.dtype), b)
    end = lax.while_loop(is_unfinished, one_round, checked(start, jnp.int32(0)))
    converged = has_converged(end) & jnp.isfinite(end.residual)
    residual = jnp.where(b_norm == 0, end.residual, end.residual / b_norm)
    x = jnp.where(jnp.isfinite(residual), end.x, jnp.nan)

    warn = functools.partial(_warn, name)
    zero = report_if(~converged, warn, end.iterations, residual, end.iterations >= max_iterations)
    return Solution(x + zero, end.iterations + zero, residual + zero, converged & (zero == 0))


def _best_multiple(A: SparseMatrix, x0: Array, b: Array) -> Array:
    """The multiple of a guess with the least residual. Derivatives solve for another `b`, which `x0` may dwarf."""
    image = A @ x0
    size = _safe_norm(image)
    return x0 * krylov.divide(krylov.dot(krylov.divide(image, size), b), size)


def _warn(method: str, iterations: np.ndarray, residual: np.ndarray, ran_out: np.ndarray) -> None:
    if not np.isfinite(residual):
        remedy = "A, b or x0 is not finite"
    elif ran_out:
        remedy = "raise max_iterations, or try another method or preconditioner"
    else:
        remedy = (
            "it stopped improving, so A may be singular, unsuited to this method, or too ill-conditioned for its "
            "dtype; try another method or preconditioner, float64, or a larger tolerance"
        )
    message = f"solve did not converge: after {iterations} iterations of {method} the residual is {residual:.3g}; "
    warnings.warn(message + remedy, ConvergenceWarning, stacklevel=1)
