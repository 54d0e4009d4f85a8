"""How attention's CPU kernels cut their work for any number of cores, and read each kind of KV cache in place."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sneppx_jax as sx
from sneppx_kernels.attention import cpu, cpu_decode
from sneppx_kernels.attention.operands import Operands
from tests.kernels import attention_options
from tests.kernels.cases.attention import attention, dense_attention
from tests.kernels.test_conformance import TOLERANCES, assert_close, check, grad, over

SPLIT_CASES = [
    attention("shares", 200, 200, heads=6, kv_heads=1, dim=8, batch=1, causal=True),
    attention("spans", 130, 2100, heads=2, kv_heads=2, dim=8, batch=1, causal=True, window=1700),
    attention("parts", 2, 900, heads=10, kv_heads=2, dim=32, batch=1, causal=True),
    attention_options.case("spans-of-a-bias", 70, 600, 2, 1, 8, 1, {"bias": (70, 600)}, dropout_rate=0.2),
]


@pytest.fixture
def plan_for(monkeypatch):
    def set_cores(cores):
        monkeypatch.setattr(cpu, "CORES", cores)
        monkeypatch.setattr(cpu_decode, "CORES", cores)

    return set_cores


def backward_plan(monkeypatch, heads, kv_heads, length=32768):
    """The tasks of a backward pass, a thread's scratch bytes, and the bytes of its results."""
    plans = []

    def size(tree):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    def launch(task, *, tasks, scratch, results, **_):
        plans.append((tasks, size(scratch), size(results)))
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results)

    def backward():
        q, k = jnp.zeros((length, heads, 64)), jnp.zeros((length, kv_heads, 64))
        x = Operands(q, k, k, jnp.zeros(2, jnp.int32))
        return cpu.backward(x, q, jnp.zeros((2, length, heads)), q, scale=1.0, batch=())

    monkeypatch.setattr(cpu, "launch", launch)
    jax.eval_shape(backward)
    return plans[0]


@pytest.mark.parametrize("cores", [2, 16, 64, 192])
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 8), (9, 3), (1, 1)])
def test_every_core_gets_work_and_only_a_small_scratch(monkeypatch, plan_for, cores, heads, kv_heads):
    plan_for(cores)
    tasks, scratch_bytes, result_bytes = backward_plan(monkeypatch, heads, kv_heads)
    assert tasks >= 0.9 * cores
    assert scratch_bytes < 1 << 20
    assert result_bytes <= 32768 * (heads + 4 * kv_heads) * 64 * 4 + cores * (1 << 19)


@over(SPLIT_CASES)
def test_plans_for_many_cores_give_the_right_gradients(plan_for, case):
    plan_for(4 if "shares" in case.name else 64)
    check(grad, case, "cpu", case.arrays())


def repeat_on_many_threads():
    cpu.CORES = cpu_decode.CORES = 16
    for case in SPLIT_CASES[:3]:
        gradient = jax.jit(grad(functools.partial(case.function, backend="cpu")))
        arrays = case.arrays()
        first = gradient(*arrays)
        assert_close(first, jax.jit(grad(case.reference))(*arrays))
        for _ in range(10):
            jax.tree.map(assert_array_equal, gradient(*arrays), first)
    assert sum("XLAEigen" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")) >= 16


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_results_repeat_with_more_threads_than_cores():
    program = f"from {__name__} import repeat_on_many_threads; repeat_on_many_threads()"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"NPROC": "16"}, check=True)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "new", "window"),
    [
        ("float32", "float32", 1, None),
        ("float32", "float32", 3, 200),
        ("float32", "float32", 70, None),
        ("float32", "float32", 70, 90),
        ("float32", "int8", 1, None),
        ("bfloat16", "bfloat16", 70, 201),
    ],
)
def test_a_cache_is_read_in_place_up_to_each_length(dtype, cache_dtype, new, window):
    rng, lengths = np.random.default_rng(0), [0, 5, 333]
    q, k, v = (jnp.asarray(rng.normal(size=(3, 333 + new, heads, 64)), dtype) for heads in (9, 3, 3))
    empty = sx.lm.KVCache.empty(3, 450, 3, 64, cache_dtype, layers=2)
    spoiled = jax.tree.map(lambda x: x + jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else x, empty)
    place = np.arange(3)[:, None], np.add.outer(lengths, np.arange(new))

    @jax.jit
    def attend(cache):
        _, cache = cache.attend(q, k, v, jnp.asarray(lengths), layer=1, backend="xla")
        return cache.advanced(np.int32(lengths)).attend(q[place], k[place], v[place], layer=1, window=window)[0]

    with jax.numpy_rank_promotion("allow"):
        expected = dense_attention(*map(np.float32, (q, k, v)), causal=True, window=window)[place]
    tolerance = 2e-2 if cache_dtype == "int8" else TOLERANCES[dtype]
    np.testing.assert_allclose(np.float32(attend(spoiled)), expected, atol=tolerance)


def test_a_gradient_through_a_cache_runs_on_the_tuned_kernels():
    q = jnp.asarray(np.random.default_rng(0).normal(size=(1, 20, 2, 8)), jnp.float32)
    cache = sx.lm.KVCache.empty(1, 32, 2, 8)
    gradient = grad(lambda q: cache.attend(q, q, q)[0])
    assert "attention_backward" in str(jax.make_jaxpr(gradient)(q))
    assert_close(jax.jit(gradient)(q), grad(lambda q: sx.ops.attention(q, q, q, causal=True))(q))
