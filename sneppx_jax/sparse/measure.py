"""Time each kernel on a matrix, on the user's own device."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sneppx_jax._checks import check_range
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.ell import ELL
from sneppx_jax.sparse.matrix import SparseMatrix
from sneppx_jax.sparse.strategies import spmv


class Timing(NamedTuple):
    """One kernel's speed on one matrix."""

    kernel: str
    time_ms: float
    bandwidth_gbps: float  # The bytes of CSR, x and y over the time, whatever the layout.
    bandwidth_utilization: float  # The layout's own bytes over the time, as a share of the device's bandwidth.


def benchmark(A: CSR, *, seconds: float = 0.3) -> list[Timing]:
    """Time `A @ x` under `jit` for about `seconds` with each kernel, and after `optimize()`.

    ELL is left out if the matrix cannot be converted. A matrix that fits in cache can pass a utilisation of 1.
    """
    if not isinstance(A, CSR):
        raise TypeError(f"A must be a CSR, got a {type(A).__name__}")
    check_range(0, seconds=seconds)
    x = jnp.ones(A.shape[1], jnp.promote_types(A.dtype, jnp.float32))
    calls: dict[str, tuple[SparseMatrix, Any]] = {
        name: (A, name) for name in ("scalar_csr", "vector_csr", "merge_path")
    }
    with contextlib.suppress(ValueError):
        calls["ell"] = ELL.from_csr(A), "ell"
    calls["optimized"] = A.optimize(), None

    def traffic(matrix: SparseMatrix) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(matrix.storage())) + sum(A.shape) * x.dtype.itemsize

    timings = []
    for name, (matrix, kernel) in calls.items():
        taken = _time(functools.partial(jax.jit(functools.partial(spmv, kernel=kernel)), matrix, x), seconds)
        timings.append(
            Timing(name, 1e3 * taken, traffic(A) / taken / 1e9, traffic(matrix) / taken / device_bandwidth())
        )
    return timings


@functools.cache
def device_bandwidth() -> float:
    """Bytes a second that the default device reads from a 256 MiB array, by the faster of a sum and a product."""
    x = jnp.ones((1 << 14, 1 << 12), jnp.float32)
    readers = jnp.sum, lambda x: lax.dot(x, x[0])
    return x.nbytes / min(_time(functools.partial(jax.jit(read), x), 0.2) for read in readers)


def _time(call: Callable[[], jax.Array], seconds: float) -> float:
    call().block_until_ready()
    times: list[float] = []
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        call().block_until_ready()
        times.append(time.perf_counter() - start)
    return float(np.median(times))
