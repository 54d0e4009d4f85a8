"""NumPy arrays that become JAX arrays without a copy."""

import math
from typing import Any

import numpy as np

ALIGNMENT = 64
"""XLA's CPU runtime adopts a buffer that is aligned to this, and copies any other."""


def aligned_zeros(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Pages that are never written cost nothing."""
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
