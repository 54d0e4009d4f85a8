"""Three Krylov methods, as in Saad's *Iterative Methods for Sparse Linear Systems* (2003).

Each takes a `b` of norm 1 and starts from zero. It stops when its own account of the residual's norm is at most
`target`, when that is NaN, or after `limit` iterations, and returns `x` and their number. `solve` checks the result.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from sneppx_jax._core.numerics import abs_squared
from sneppx_kernels.spmv.cg_update import update_residual

Map = Callable[[Array], Array]
Method = Callable[[Map, Map, Array, Array, Array], tuple[Array, Array]]


def dot(x: Array, y: Array) -> Array:
    return jnp.vdot(x, y, precision=lax.Precision.HIGHEST)


def norm(x: Array) -> Array:
    return jnp.sqrt(dot(x, x).real)


def divide(x: Array, y: Array) -> Array:
    """`x / y`, or 0 where `y` is 0."""
    return jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y))


class _CG(NamedTuple):
    x: Array
    r: Array
    p: Array
    rho: Array
    residual: Array
    iterations: Array


def cg(
    multiply: Map, precondition: Map, b: Array, target: Array, limit: Array, *, scales: Array | None
) -> tuple[Array, Array]:
    """Conjugate gradients, for a matrix and a preconditioner that are Hermitian and definite.

    If the preconditioner is diagonal, `scales` holds it, which saves passes over the vectors.
    """

    def step(state: _CG) -> _CG:
        q = multiply(state.p)
        alpha = state.rho / dot(state.p, q)
        if scales is None:
            r = state.r - alpha * q
            z = precondition(r)
            squares, rho = dot(r, r), dot(r, z)
        else:
            r, (squares, rho) = update_residual(state.r, q, scales, alpha, backend=None)
            z = scales * r
        p = z + rho / state.rho * state.p
        return _CG(state.x + alpha * state.p, r, p, rho, jnp.sqrt(squares.real), state.iterations + 1)

    z = precondition(b)
    start = _CG(jnp.zeros_like(b), b, z, dot(b, z), norm(b), jnp.int32(0))
    end = lax.while_loop(lambda state: (state.residual > target) & (state.iterations < limit), step, start)
    return end.x, end.iterations


class _BiCGSTAB(NamedTuple):
    x: Array
    r: Array
    p: Array
    shadow: Array
    rho: Array
    residual: Array
    iterations: Array


def bicgstab(multiply: Map, precondition: Map, b: Array, target: Array, limit: Array) -> tuple[Array, Array]:
    """Van der Vorst's method. Where it would break down, it starts again from its residual."""

    def step(state: _BiCGSTAB) -> _BiCGSTAB:
        y = precondition(state.p)
        v = multiply(y)
        alpha = state.rho / dot(state.shadow, v)
        s = state.r - alpha * v
        z = precondition(s)
        t = multiply(z)
        omega = divide(dot(t, s), dot(t, t))
        r = s - omega * t
        rho = dot(state.shadow, r)
        residual = norm(r)
        breaks_down = (omega == 0) | (abs(rho) <= jnp.finfo(b.dtype).eps ** 2 * residual)  # The shadow has norm 1.
        beta = jnp.where(breaks_down, 0, rho / state.rho * alpha / omega)
        return _BiCGSTAB(
            x=state.x + alpha * y + omega * z,
            r=r,
            p=r + beta * (state.p - omega * v),
            shadow=jnp.where(breaks_down, r / residual, state.shadow),
            rho=jnp.where(breaks_down, residual, rho),
            residual=residual,
            iterations=state.iterations + 1,
        )

    start = _BiCGSTAB(jnp.zeros_like(b), b, b, b, dot(b, b), norm(b), jnp.int32(0))
    end = lax.while_loop(lambda state: (state.residual > target) & (state.iterations < limit), step, start)
    return end.x, end.iterations


class _Arnoldi(NamedTuple):
    basis: Array  # [restart + 1, unknowns]: orthonormal rows, and then zeros.
    rotations: Array  # The product of the Givens rotations that turn the Hessenberg matrix into `triangle`.
    triangle: Array
    iterations: Array


def gmres(
    multiply: Map, precondition: Map, b: Array, target: Array, limit: Array, *, restart: int
) -> tuple[Array, Array]:
    """One cycle of GMRES, of at most `restart` iterations."""

    def product(x: Array, y: Array) -> Array:
        return jnp.matmul(x, y, precision=lax.Precision.HIGHEST)

    def is_unfinished(state: _Arnoldi) -> Array:
        residual = abs(state.rotations[state.iterations, 0])
        return (residual > target) & (state.iterations < jnp.minimum(limit, restart))

    def step(state: _Arnoldi) -> _Arnoldi:
        basis, rotations, triangle, k = state
        w = multiply(precondition(basis[k]))
        column = jnp.zeros(restart + 1, b.dtype)
        for _ in range(2):  # Classical Gram-Schmidt is accurate when it is done twice.
            overlaps = product(basis, w.conj()).conj()
            w -= product(overlaps, basis)
            column += overlaps
        below = norm(w)
        column = product(rotations, column)

        length = jnp.sqrt(abs_squared(column[k]) + below**2)
        cosine = column[k] / length
        sine = below / length
        upper = cosine.conj() * rotations[k] + sine * rotations[k + 1]
        lower = cosine * rotations[k + 1] - sine * rotations[k]
        return _Arnoldi(
            basis.at[k + 1].set(divide(w, below)),
            rotations.at[k].set(upper).at[k + 1].set(lower),
            triangle.at[:, k].set(column.at[k].set(length)),
            k + 1,
        )

    identity = jnp.eye(restart + 1, dtype=b.dtype)
    basis = jnp.zeros((restart + 1, len(b)), b.dtype).at[0].set(b)
    end = lax.while_loop(is_unfinished, step, _Arnoldi(basis, identity, identity, jnp.int32(0)))
    is_used = jnp.arange(restart + 1) < end.iterations
    coefficients = solve_triangular(end.triangle, jnp.where(is_used, end.rotations[:, 0], 0))
    return precondition(product(coefficients, end.basis)), end.iterations
