"""How a call's tasks are shared among threads, also when there are far more threads than cores."""

import ctypes
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from sneppx_kernels.runtime import bridge, native, threads
from sneppx_kernels.runtime.target import compiled

_own_thread = native.c_function("pthread_self", 0)
_sleep = native.c_function("usleep", 1)


@compiled
def _count_up(index, x, results, scratch, microseconds):
    """Add 1 by way of the whole scratch, which another thread's writes would spoil, and note which thread did."""
    y, thread = results
    for i in range(len(scratch)):
        scratch[i] = x[index]
    if microseconds:
        _sleep(microseconds)
    y[index] = scratch[0] + scratch[len(scratch) - 1] - x[index] + 1
    thread[index] = _own_thread() >> 12


def count_up(x, scratch=16, microseconds=0):
    results = bridge.ints(len(x)), bridge.ints(len(x))
    work = {"tasks": len(x), "cost": 10**12, "scratch": bridge.ints(scratch), "settings": microseconds}
    return bridge.launch(_count_up, batch=(), operands=x, results=results, **work)


@jax.jit
def calls_in_close_succession(x):
    """Calls that want different numbers of workers and different scratch. It adds 1,000."""

    def two_calls(_, x):
        x = count_up(x)[0]
        return x.at[:3].set(count_up(x[:3], scratch=999)[0]).at[3:].add(1)

    return jax.lax.fori_loop(0, 500, two_calls, x)


def check_sharing(pool_size):
    x = np.arange(200, dtype=np.int32)
    y, thread = jax.jit(functools.partial(count_up, microseconds=20_000))(x)
    np.testing.assert_array_equal(y, x + 1)
    assert 1 + 4 < len(np.unique(thread)) <= pool_size + 1  # Helpers have recruited helpers.

    inputs = [jax.device_put(x + number, device) for number in range(3) for device in jax.devices()]
    with ThreadPoolExecutor(6) as pool:
        outputs = pool.map(lambda x: np.asarray(calls_in_close_succession(x)), inputs)
        for given, got in zip(inputs, outputs, strict=True):
            np.testing.assert_array_equal(got, np.asarray(given) + 1000)

    # No helper stays in its seat for good.
    while seats().any():
        os.sched_yield()


def seats():
    size = (threads._FIRST_SEAT + 64 * threads.SEATS) // 8
    words = np.ctypeslib.as_array((ctypes.c_int64 * size).from_address(threads.shared_memory()))
    return words[threads._FIRST_SEAT // 8 :]


def test_more_threads_than_cores_on_two_devices():
    script = "from tests.kernels.test_threads import check_sharing; check_sharing(64)"
    environment = os.environ | {"PJRT_NPROC": "64", "NPROC": "64", "JAX_NUM_CPU_DEVICES": "2"}
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr.decode()


def test_calls_in_close_succession():
    np.testing.assert_array_equal(calls_in_close_succession(np.arange(7, dtype=np.int32)), np.arange(7) + 1000)


@pytest.mark.parametrize("size", [threads.KEPT_SCRATCH // 2, 2 * threads.KEPT_SCRATCH], ids=["kept", "freed"])
def test_large_scratch(size):
    def body(_, x):
        return count_up(count_up(x, scratch=size // 4)[0])[0]

    np.testing.assert_array_equal(jax.lax.fori_loop(0, 3, body, np.int32([0, 10])), [6, 16])
