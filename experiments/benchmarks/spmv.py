"""Sparse times vector against JAX, SciPy and MKL. With a folder as argument, also its small `.mtx` files."""

import operator
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, BCSR

import sneppx_jax as sx
from experiments.benchmarks import matrices, mkl
from experiments.benchmarks.harness import jitted, normal, race, report, summarize
from sneppx_jax.sparse.measure import device_bandwidth

LOOP = 1000


def compare(name: str) -> dict[str, float]:
    m = matrices.matrix(name)
    A, x = sx.sparse.CSR.from_scipy(m), normal(m.shape[1])
    host = np.array(x)
    A.optimize()  # The first one of a shape compiles.
    start = time.perf_counter()
    optimized = jax.block_until_ready(A.optimize())
    inspection = time.perf_counter() - start
    seconds = race(
        {
            "ours": jitted(operator.matmul, A, x),
            "optimized": jitted(operator.matmul, optimized, x),
            "BCSR": jitted(operator.matmul, BCSR.from_scipy_sparse(m), x),
            "BCOO": jitted(operator.matmul, BCOO.from_scipy_sparse(m), x),
            "SciPy": lambda: m @ host,
            "MKL": mkl.optimized_product(m, host),
        },
        rounds=3,
    )
    transposed = race({"ours": jitted(operator.matmul, A.T, x), "SciPy": lambda: m.T @ host}, rounds=3)
    traffic = sum(leaf.nbytes for leaf in jax.tree.leaves(optimized.storage())) + 2 * x.nbytes
    ratios = {
        "A @ x over JAX": min(seconds["BCSR"], seconds["BCOO"]) / seconds["ours"],
        "A @ x over SciPy": seconds["SciPy"] / seconds["ours"],
        "A.T @ x over SciPy": transposed["SciPy"] / transposed["ours"],
        "optimized over MKL": seconds["MKL"] / seconds["optimized"],
        "optimized, share of bandwidth": traffic / seconds["optimized"] / device_bandwidth(),
        "optimize() in products": inspection / seconds["ours"],
    }
    layout = type(optimized.storage()[1]).__name__
    times = f"{A.strategy.cpu} {1e3 * seconds['ours']:.2f} ms | {layout} {1e3 * seconds['optimized']:.2f} ms"
    print(f"{name} | {m.nnz / 1e6:.1f} M | {times} | " + " | ".join(f"{r:.2f}" for r in ratios.values()), flush=True)
    return ratios


def small(path: Path) -> None:
    """Products inside one compiled loop, each feeding the next, against SciPy's bare products."""
    A = sx.sparse.read(path)
    m, x = A.to_scipy(), np.ones(A.shape[1], A.dtype)

    def loop(A: sx.sparse.CSR, x: jax.Array) -> jax.Array:
        def step(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            y = A @ state[0]
            return state[0].at[0].add(0 * y[0]), y

        return jax.lax.fori_loop(0, LOOP, step, (x, jnp.zeros(A.shape[0], A.dtype)))[1]

    seconds = race({"ours": jitted(loop, A, x), "SciPy": lambda: [m @ x for _ in range(LOOP)][-1]}, rounds=3)
    report(path.name, {name: taken / LOOP for name, taken in seconds.items()})


def main() -> None:
    print(f"The machine reads memory at {device_bandwidth() / 1e9:.0f} GB/s.")
    rows = [compare(name) for name in matrices.NAMES]
    summarize({column: [row[column] for row in rows] for column in rows[0]})
    print(f"MKL ran {mkl.loaded_kernels()}.")
    for folder in sys.argv[1:]:
        for path in sorted(Path(folder).glob("*.mtx")):
            small(path)


if __name__ == "__main__":
    main()
