"""`solve` against dense solutions, and our matrices in other libraries' solvers."""

import functools

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from numpy.testing import assert_allclose

from sneppx_jax.sparse import CSR, ConvergenceWarning, Multigrid, diags, solve, solvers

pytestmark = pytest.mark.filterwarnings("error::sneppx_jax.sparse.ConvergenceWarning")

N = 40
B = np.random.default_rng(0).normal(size=N).astype(np.float32)
SYMMETRIC = diags([-1.0, np.linspace(2.1, 9, N), -1.0], [-1, 0, 1], (N, N))
GENERAL = SYMMETRIC + diags(0.7, 1, (N, N))


def poisson(side):
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.kronsum(line, line, format="csr")


@pytest.mark.parametrize(("method", "A"), [("cg", SYMMETRIC), ("bicgstab", GENERAL), ("gmres", GENERAL)])
def test_solutions_and_gradients_at_any_scale(method, A):
    @jax.jit
    def with_gradients(values, b):
        x, pullback = jax.vjp(lambda v, b: solve(A.with_values(v), b, method=method, restart=5), values, b)
        return x, *pullback(B)

    dense = np.float64(A.toarray())
    adjoint = np.linalg.solve(dense.T, B)
    for scale in 1.0, 1e-30, 1e30, 0.0:
        x = np.linalg.solve(dense, scale * B)
        expected = x, -np.outer(adjoint, x)[dense != 0], adjoint
        for actual, wanted in zip(with_gradients(A.values, scale * B), expected, strict=True):
            assert_allclose(actual, wanted, atol=1e-5 * abs(wanted).max())


def test_vmap_over_matrices_and_columns_with_a_guess():
    columns = np.stack([B, 0 * B], axis=1)
    exact = np.linalg.solve(GENERAL.toarray(), columns)
    solution = jax.vmap(lambda scale: solve(scale * GENERAL, columns, x0=exact, return_info=True))(
        jnp.array([1.0, 4.0])
    )
    assert_allclose(solution.x, [exact, exact / 4], atol=1e-5)
    assert solution.converged.all()
    assert not solution.iterations.any()


def test_complex_gmres():
    A = GENERAL + diags(2j, -2, (N, N))
    assert_allclose(solve(A, B, method="gmres", preconditioner=None), np.linalg.solve(A.toarray(), B), atol=1e-5)


def test_multigrid_takes_few_iterations_and_rounding_is_no_failure():
    m = poisson(40)
    A, b = CSR.from_scipy(m), np.ones(1600, np.float32)
    solution = solve(A, b, method="cg", preconditioner=Multigrid.from_matrix(A), return_info=True)
    assert_allclose(solution.x, scipy.sparse.linalg.spsolve(m, b), rtol=1e-4)
    assert solution.iterations < 20  # Jacobi takes 70.
    assert solution.residual > 1e-6


def test_cg_on_a_large_matrix_takes_the_steps_that_scipy_does():
    n, rng = 220_000, np.random.default_rng(0)
    m = sp.diags_array([-1, -1, rng.uniform(4, 9, n), -1, -1], offsets=range(-2, 3), shape=(n, n), dtype=np.float32)
    assert m.nnz > solvers.WORTH_OPTIMIZING
    b = rng.standard_normal(n, np.float32)
    expected, _ = scipy.sparse.linalg.cg(m, b, maxiter=4, M=sp.diags_array(1 / m.diagonal()))
    with pytest.warns(ConvergenceWarning):
        x = solve(CSR.from_scipy(m), b, method="cg", max_iterations=4).block_until_ready()
    assert_allclose(x, expected, atol=1e-5)


def test_failure_is_never_silent():
    attempt = jax.jit(functools.partial(solve, method="cg", return_info=True))
    singular = SYMMETRIC.with_values(SYMMETRIC.values.at[:3].set(0))
    for A, b, limit, tolerance, message in [
        (SYMMETRIC, B, 2, 1e-5, "after 2 iterations .* raise max_iterations"),
        (SYMMETRIC, B, 999, 1e-12, "stopped improving"),
        (singular, B, 999, 1e-5, "did not converge"),
        (SYMMETRIC, B * np.nan, 999, 1e-5, "not finite"),
    ]:
        with pytest.warns(ConvergenceWarning, match=message):
            assert not attempt(A, b, max_iterations=limit, tolerance=tolerance).converged
    with pytest.warns(ConvergenceWarning):  # Only the gradient's solve has anything to do.
        jax.grad(lambda b: solve(SYMMETRIC, b, method="cg", max_iterations=2).sum())(0 * B).block_until_ready()


def test_other_libraries_solvers_take_a_matrix():
    expected = np.linalg.solve(np.float64(GENERAL.toarray()), B)
    assert_allclose(scipy.sparse.linalg.bicg(GENERAL, np.float64(B), rtol=1e-12)[0], expected, atol=1e-10)
    solution = lineax.linear_solve(GENERAL.to_lineax(), B, lineax.LU())
    assert_allclose(solution.value, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: solve(GENERAL[:3], B), ValueError, "square"),
        (lambda: solve(GENERAL, B[:3]), ValueError, r"b must have shape \[40\]"),
        (lambda: solve(GENERAL, B, method="lu"), ValueError, "method must be one of"),
        (lambda: solve(GENERAL, B, preconditioner="ilu"), ValueError, "preconditioner must be one of"),
        (lambda: jax.jit(lambda A: solve(A, B, preconditioner="multigrid"))(GENERAL), TypeError, "outside jit"),
        (lambda: Multigrid.from_matrix(diags(1.0, 1, (N, N))), ValueError, "no zero on the diagonal"),
    ],
)
def test_mistakes_name_the_argument(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_scipy_solves_least_squares_with_our_products():
    dense = np.float32(np.random.default_rng(0).normal(size=(9, 4)))
    b = np.arange(9.0)
    x, *_ = scipy.sparse.linalg.lsqr(CSR.from_dense(dense), b, atol=1e-12, btol=1e-12)
    np.testing.assert_allclose(x, np.linalg.lstsq(np.float64(dense), b)[0], rtol=1e-6)
