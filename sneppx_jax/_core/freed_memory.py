"""`sx.devices.keep_freed_memory`"""

import ctypes
import platform

import jax
import numpy as np

from sneppx_jax._core.checks import check_int

_is_chosen = False
"""Whether a limit has been set in this process."""


def keep_freed_memory(limit: int = 2 << 30) -> bool:
    """Reuse the large buffers that JAX frees on a CPU, so that a step does not fault its memory in again.

    Call it once, at any time. It redirects jaxlib's calls of the allocator, and leaves NumPy's and all others alone.
    Beyond 256 MB, kept buffers are released as buffers of other sizes are needed, so JAX's peak rises by at most that.

    Args:
        limit: The most bytes to keep. 0 releases them all, and keeps no more.

    Returns:
        Whether it works here. It needs Linux with glibc's own allocator, and does nothing elsewhere.
    """
    global _is_chosen
    check_int(0, limit=limit)
    _is_chosen = True
    from sneppx_kernels.runtime import bridge, recycling  # These import Numba.

    if bridge.unsupported(np.dtype(np.float32)):
        return False
    return recycling.keep_at_most(min(int(limit), np.iinfo(np.int64).max))


def keep_if_on_cpu() -> None:
    """For the commands and `accelerate`. A limit that is set already stays. Accelerators have their own allocators."""
    if jax.default_backend() == "cpu" and not _is_chosen:
        keep_freed_memory()


def trim_heap() -> None:
    """Give the system back what glibc holds unused. Compiling 30 unrolled layers leaves 0.4 GB of that."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
