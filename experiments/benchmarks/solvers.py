"""Conjugate gradients on a Poisson problem of 1 M unknowns, against SciPy with the same Jacobi preconditioner."""

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import sneppx_jax as sx
from experiments.benchmarks.harness import Contender, race, report

TOLERANCE = 1e-4
"""float32 reaches this."""


def poisson(side: int, axes: int) -> scipy.sparse.csr_array:
    """Diffusion on a grid, with a random conductivity on each link."""
    rng = np.random.default_rng(0)
    difference = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(side + 1, side))
    m = scipy.sparse.csr_array((side**axes, side**axes))
    for axis in range(axes):
        before, after = scipy.sparse.eye_array(side**axis), scipy.sparse.eye_array(side ** (axes - 1 - axis))
        gradient = scipy.sparse.kron(scipy.sparse.kron(before, difference, "csr"), after, "csr")
        m += gradient.T @ scipy.sparse.diags_array(rng.uniform(0.5, 2, gradient.shape[0])) @ gradient
    return scipy.sparse.csr_array((m.data, m.indices.astype(np.int32), m.indptr.astype(np.int32)))


def _right_side(m: scipy.sparse.csr_array) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(m.shape[0]).astype(m.dtype)


def _ours(
    A: sx.sparse.SparseMatrix, b: np.ndarray, preconditioner: sx.sparse.solvers.Preconditioner
) -> sx.sparse.Solution:
    solution = sx.sparse.solve(A, b, method="cg", preconditioner=preconditioner, tolerance=TOLERANCE, return_info=True)
    return jax.block_until_ready(solution)


def with_jacobi(m: scipy.sparse.csr_array) -> dict[str, Contender]:
    b = _right_side(m)
    A = sx.sparse.CSR.from_scipy(m)
    scales = 1 / m.diagonal()
    jacobi = scipy.sparse.linalg.LinearOperator(m.shape, lambda r: scales * r, dtype=m.dtype)
    return {
        "ours": lambda: _ours(A, b, "jacobi").x,
        "SciPy": lambda: scipy.sparse.linalg.cg(m, b, rtol=TOLERANCE, M=jacobi)[0],
    }


def compare(name: str, m: scipy.sparse.csr_array) -> None:
    b = _right_side(m)
    A = sx.sparse.CSR.from_scipy(m)
    optimized = A.optimize()
    multigrid = sx.sparse.Multigrid.from_matrix(A)
    contenders = with_jacobi(m) | {
        "ours, optimised before": lambda: _ours(optimized, b, "jacobi").x,
        "ours with multigrid": lambda: _ours(optimized, b, multigrid).x,
    }
    iterations = [int(_ours(optimized, b, preconditioner).iterations) for preconditioner in ("jacobi", multigrid)]
    report(f"{name}, {m.dtype}", race(contenders, rounds=3, tolerance=2e-2), f"iterations: {iterations}")


def main() -> None:
    cube = poisson(100, 3)
    compare("100 x 100 x 100", cube.astype(np.float32))
    with jax.enable_x64():
        compare("100 x 100 x 100", cube)
    compare("1,000 x 1,000", poisson(1000, 2).astype(np.float32))


if __name__ == "__main__":
    main()
