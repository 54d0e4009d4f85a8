"""Sparse times dense matrix, alone and with its gradients, against JAX, SciPy and PyTorch."""

import operator
import warnings
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental.sparse import BCSR

import sneppx_jax as sx
from experiments.benchmarks import matrices
from experiments.benchmarks.harness import jitted, normal, race, report, to_torch


def compare(name: str, m: matrices.sp.csr_array, width: int) -> None:
    A, stock = sx.sparse.CSR.from_scipy(m), BCSR.from_scipy_sparse(m)
    x, dy = normal(m.shape[1], width), normal(m.shape[0], width, seed=1)
    host_x, host_dy, torch_x, torch_dy = np.array(x), np.array(dy), to_torch(x), to_torch(dy)
    peer, peer_transposed = (
        torch.sparse_csr_tensor(*map(torch.tensor, (a.indptr, a.indices, a.data)), a.shape, check_invariants=True)
        for a in (m, m.T.tocsr())
    )
    forward = {
        "ours": jitted(operator.matmul, A, x),
        "BCSR": jitted(operator.matmul, stock, x),
        "SciPy": lambda: m @ host_x,
        "PyTorch": lambda: peer @ torch_x,
    }
    report(f"{name}, {width} columns", race(forward, rounds=3))

    def in_x(A: Any, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        y, pullback = jax.vjp(lambda x: operator.matmul(A, x), x)
        return y, *pullback(dy)

    backward = {
        "ours": jitted(in_x, A, x, dy),
        "BCSR": jitted(in_x, stock, x, dy),
        "SciPy": lambda: (m @ host_x, m.T @ host_dy),
        "PyTorch with a stored transpose": lambda: (peer @ torch_x, peer_transposed @ torch_dy),
    }
    report("  with the gradient in X", race(backward, rounds=3))
    if width == 32:

        def in_both(A: Any, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
            y, pullback = jax.vjp(operator.matmul, A, x)
            dA, dx = pullback(dy)
            return y, jax.tree.leaves(dA)[0], dx

        both = {"ours": jitted(in_both, A, x, dy), "BCSR": jitted(in_both, stock, x, dy)}
        report("  with the gradients in X and in the values", race(both, rounds=3))


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    for name, m in (
        ("power law, 1 M", matrices.power_law(100_000, 1_000_000)),
        ("uniform, 1.2 M", matrices.matrix("uniform, 60 a row")),
        ("27-point stencil, 1.6 M", matrices.stencil(40)),
    ):
        for width in (8, 32, 128):
            compare(name, m, width)


if __name__ == "__main__":
    main()
