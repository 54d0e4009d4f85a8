"""How fast the cores read memory together."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from experiments.benchmarks.llm.engine import CORES

_BYTES = 1 << 29


@numba.njit(nogil=True, cache=True)
def _read(streams: np.ndarray) -> int:
    """Four streams at once, since one alone leaves a core's prefetchers partly idle."""
    total = 0
    for i in range(streams.shape[1]):
        total += streams[0, i] + streams[1, i] + streams[2, i] + streams[3, i]
    return total


def read_bandwidth() -> float:
    """Bytes a second, in the best of several passes over an array far larger than the caches."""
    parts = np.ones((CORES, 4, _BYTES // (CORES * 4 * 8)), np.int64)
    times = []
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(12):
            start = time.perf_counter()
            list(pool.map(_read, parts))
            times.append(time.perf_counter() - start)
    return parts.nbytes / min(times)
