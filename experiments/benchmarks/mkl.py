"""MKL's inspector-executor product, through ctypes."""

import ctypes
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse as sp

_NON_TRANSPOSE, _GENERAL = 10, 20


class _Description(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("mode", ctypes.c_int), ("diag", ctypes.c_int))


def optimized_product(m: sp.csr_array, x: np.ndarray) -> Callable[[], np.ndarray]:
    """`m @ x` after `mkl_sparse_optimize`, into an array that is reused."""
    library = ctypes.CDLL(str(next(Path(sys.prefix, "lib").glob("libmkl_rt.so*"))))
    handle, general, y = ctypes.c_void_p(), _Description(_GENERAL), np.empty(m.shape[0], np.float32)

    def call(name: str, *args: object) -> None:
        if status := getattr(library, f"mkl_sparse_{name}")(*args):
            raise RuntimeError(f"mkl_sparse_{name} returned {status}")

    arrays = [a.ctypes.data_as(ctypes.c_void_p) for a in (m.indptr, m.indptr[1:], m.indices, m.data, x, y)]
    call("s_create_csr", ctypes.byref(handle), 0, *m.shape, *arrays[:4])
    call("set_mv_hint", handle, _NON_TRANSPOSE, general, 1_000_000)
    call("optimize", handle)

    def multiply() -> np.ndarray:
        call("s_mv", _NON_TRANSPOSE, ctypes.c_float(1), handle, general, arrays[4], ctypes.c_float(0), arrays[5])
        return y

    return multiply


def loaded_kernels() -> str:
    """The library that MKL chose for this processor, once it has run. `libmkl_def` is its slow, generic code."""
    return ", ".join(sorted(set(re.findall(r"libmkl_(?:def|mc3|avx\d+)", Path("/proc/self/maps").read_text()))))
