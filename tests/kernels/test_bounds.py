"""Kernels touch nothing past their operands, whatever the traced values are."""

import ctypes
import functools
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sneppx_kernels.attention import cpu as attention
from sneppx_kernels.grouped_matmul import cpu as grouped
from tests.kernels.cases import TYPICAL
from tests.kernels.test_conformance import over, with_derivatives

EXTREMES = np.int32([-(2**31), -1000, -1, 0, 1, 17, 64, 1000, 2**31 - 1])


def fenced(x):
    """A copy of `x` that ends less than 64 bytes before a page that cannot be read."""
    size = -(-x.nbytes // 64) * 64
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + pages):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), mmap.PAGESIZE, 0) == 0
    copy = memory[mmap.PAGESIZE + pages - size :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    array = jax.device_put(copy, may_alias=True)
    assert array.unsafe_buffer_pointer() == copy.ctypes.data
    return array


@over(TYPICAL)
def test_ragged_edges(case):
    f = jax.jit(with_derivatives(functools.partial(case.function, backend="cpu")))
    jax.tree.map(np.testing.assert_array_equal, f(*map(fenced, case.arrays())), f(*case.arrays()))


# XLA pads an unevenly sharded batch with arbitrary values, which bypass the public functions' clipping.


def test_any_group_ends():
    x, w, rng = (
        fenced(np.ones((48, 20), np.float32)),
        fenced(np.ones((4, 20, 20), np.float32)),
        np.random.default_rng(0),
    )
    product = jax.jit(functools.partial(grouped.product, transposed=False, batch=()))
    outer = jax.jit(functools.partial(grouped.outer, batch=()))
    for ends in rng.choice(EXTREMES, (100, 4)):
        assert set(np.unique(product(x, w, ends)[0])) <= {0, 20}
        assert set(np.unique(outer(x, x, ends)[0])) <= set(range(49))


@pytest.mark.parametrize("queries", [2, 70])
def test_any_band(queries):
    q, k = (fenced(np.ones((length, 2, 8), np.float32)) for length in (queries, 140))
    options = jnp.zeros((0, 0, 0), bool), jnp.zeros(0, jnp.int32), jnp.zeros(0, jnp.int32)
    forward = jax.jit(lambda q, k, band: attention.forward(q, k, k, band, *options, scale=1.0, batch=()))
    for first in EXTREMES:
        for last in EXTREMES:
            assert set(np.unique(forward(q, k, np.int32([first, last]))[0].round(3))) <= {0, 1}
