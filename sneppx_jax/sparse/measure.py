"""Time each kernel on a matrix, on the user's own device."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sneppx_jax._core.checks import check_range
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.ell import ELL
from sneppx_jax.sparse.matrix import SparseMatrix
from sneppx_jax.sparse.strategies import KernelName, spmv

CSR_KERNELS: tuple[KernelName, ...] = ("scalar_csr", "vector_csr", "merge_path")


class Timing(NamedTuple):
    """One kernel's speed on one matrix."""

    kernel: str
    time_ms: float
    bandwidth_gbps: float  # The bytes of CSR, x and y over the time, whatever the layout.
    bandwidth_utilization: float  # The layout's own bytes over the time, as a share of the device's bandwidth.


def benchmark(A: CSR, *, seconds: float = 0.3) -> list[Timing]:
    """Time `A @ x` under `jit` for about `seconds` with each kernel, and after `optimize()`.

    ELL is left out if the matrix cannot be converted. A matrix that fits in cache can pass a utilisation of 1.

    Args:
        A: The matrix.
        seconds: The time to spend on each kernel.
    """
    if not isinstance(A, CSR):
        raise TypeError(f"A must be a CSR, got a {type(A).__name__}")
    check_range(0, seconds=seconds)
    x = jnp.ones(A.shape[1], jnp.promote_types(A.dtype, jnp.float32))
    timings = [_timing(kernel, A, A, kernel, x, seconds) for kernel in CSR_KERNELS]
    try:
        ell = ELL.from_csr(A)
    except ValueError:  # Its padding would be out of proportion.
        pass
    else:
        timings.append(_timing("ell", A, ell, "ell", x, seconds))
    return [*timings, _timing("optimized", A, A.optimize(), None, x, seconds)]


def _timing(name: str, A: CSR, matrix: SparseMatrix, kernel: KernelName | None, x: jax.Array, seconds: float) -> Timing:
    """`matrix` is `A` in the layout to be timed."""
    product = jax.jit(functools.partial(spmv, kernel=kernel))
    taken = _median_seconds(lambda: product(matrix, x), seconds)
    return Timing(
        kernel=name,
        time_ms=1e3 * taken,
        bandwidth_gbps=_bytes_moved(A, x) / taken / 1e9,
        bandwidth_utilization=_bytes_moved(matrix, x) / taken / device_bandwidth(),
    )


def _bytes_moved(A: SparseMatrix, x: jax.Array) -> int:
    matrix_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(A.storage()))
    vector_bytes = sum(A.shape) * x.dtype.itemsize
    return matrix_bytes + vector_bytes


@functools.cache
def device_bandwidth() -> float:
    """Bytes a second that the default device reads from a 256 MiB array, by the faster of a sum and a product."""
    x = jnp.ones((1 << 14, 1 << 12), jnp.float32)
    by_sum = jax.jit(jnp.sum)
    by_product = jax.jit(lambda x: lax.dot(x, x[0]))
    fastest = min(_median_seconds(functools.partial(read, x), 0.2) for read in (by_sum, by_product))
    return x.nbytes / fastest


def _median_seconds(call: Callable[[], jax.Array], seconds: float) -> float:
    call().block_until_ready()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call().block_until_ready()
        times.append(time.perf_counter() - start)
    return float(np.median(times))
