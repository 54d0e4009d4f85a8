"""Sparse times dense matrix, alone and with its gradient in the dense one, against JAX, SciPy and PyTorch."""

import operator
import warnings
from collections import defaultdict
from typing import Any

import jax
import numpy as np
import scipy.sparse
import torch
from jax.experimental.sparse import BCSR

import sneppx_jax as sx
from experiments.benchmarks import matrices
from experiments.benchmarks.harness import jitted, normal, race, report, summarize, to_torch

MAX_TERMS = 330_000_000
"""JAX's gradient holds a number for each entry and dense column, so wider products are left out."""


def with_gradient(A: Any, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
    y, pullback = jax.vjp(lambda x: A @ x, x)
    return y, *pullback(dy)


def compare(m: scipy.sparse.csr_array, width: int) -> dict[str, dict[str, float]]:
    """PyTorch gets the transpose ready-made, which spares it a conversion in every backward pass."""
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
    both = {
        "ours": jitted(with_gradient, A, x, dy),
        "BCSR": jitted(with_gradient, stock, x, dy),
        "SciPy": lambda: (m @ host_x, m.T @ host_dy),
        "PyTorch": lambda: (peer @ torch_x, peer_transposed @ torch_dy),
    }
    return {"product": race(forward, rounds=1), "with gradient": race(both, rounds=1)}


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    ratios = defaultdict(list)
    for name in matrices.NAMES:
        m = matrices.matrix(name)
        for width in (width for width in (8, 32, 128) if max(m.nnz, 4 * m.shape[0]) * width <= MAX_TERMS):
            for work, seconds in compare(m, width).items():
                report(f"{name}, {width} columns, {work}", seconds)
                for peer in ("BCSR", "SciPy", "PyTorch"):
                    ratios[f"{work} over {peer}"].append(seconds[peer] / seconds["ours"])
    summarize(ratios)


if __name__ == "__main__":
    main()
