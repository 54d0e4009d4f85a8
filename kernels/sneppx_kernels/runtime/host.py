"""NumPy arrays that become JAX arrays without a copy."""

import math

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64
"""XLA's CPU runtime adopts a buffer that is aligned to this, and copies any other."""


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Pages that are never written cost nothing."""
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
