"""`sneppx spmv`"""

from collections.abc import Sequence

import sneppx_jax as sx
from sneppx_jax.cli._options import Job, bind
from sneppx_jax.cli.pagerank import File, Reading


def spmv(file: File, /, reading: Reading, seconds: float = 0.3) -> None:
    """Time the product of a matrix and a vector with each kernel.

    Args:
        file: A Matrix Market file, a SciPy .npz or an edge list.
        seconds: How long to time each kernel.
    """
    A = sx.sparse.read(file, **vars(reading))
    timings = sx.sparse.benchmark(A, seconds=seconds)
    kernel = sx.sparse.auto_config(A).kernel
    print(f"{A.shape[0]} x {A.shape[1]}, {A.nnz} {A.dtype} entries; auto_config picks {kernel}")
    print(f"{'kernel':<12}{'time (ms)':>12}{'GB/s':>10}{'utilisation':>14}")
    for row in timings:
        print(f"{row.kernel:<12}{row.time_ms:>12.4f}{row.bandwidth_gbps:>10.2f}{row.bandwidth_utilization:>14.1%}")


def parse(arguments: Sequence[str]) -> Job:
    return bind(spmv, arguments)
