"""Split-key decoding over a partly filled cache, plain and INT8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx
from sneppx_kernels.attention.cached import rules
from sneppx_kernels.attention.operands import Cache
from tests.kernels.cases.attention import dense_attention
from tests.kernels.test_conformance import TOLERANCES

pytestmark = pytest.mark.accelerators


def quantized(x):
    """The integers, their scales, and what they stand for."""
    groups = np.split(x, range(32, x.shape[-1], 32), axis=-1)
    scales = np.float32(np.stack([abs(group).max(-1) / 127 for group in groups], -1))
    wide = scales.repeat(32, -1)[..., : x.shape[-1]]
    integers = np.rint(x / wide).astype(np.int8)
    return integers, scales, integers * wide


@pytest.mark.parametrize(
    ("dtype", "stored", "new", "window", "dims", "capacity"),
    [
        ("float32", "int8", 1, None, (96, 70), 300),
        ("bfloat16", "int8", 3, 200, (8, 32), 600),
        ("float32", "float16", 19, 5, (24, 24), 9),
        ("float16", "float16", 2, 2**40, (16, 16), 0),
    ],
)
def test_against_float64(triton, dtype, stored, new, window, dims, capacity):
    """All but the first tokens of the middle layer are NaN, and so must never be read."""
    rng, lengths = np.random.default_rng(0), np.int32([-5, 1, capacity * 2 // 3, 2**31 - 1])
    sizes = (4, dims[0]), (2, dims[0]), (2, dims[1])
    q, k, v = (rng.normal(size=(4, new, *size)).astype(jnp.dtype(dtype)) for size in sizes)
    used = (np.arange(capacity) < lengths[:, None, None]) & (np.arange(3) == 1)[:, None]

    def cache(dim):
        x = rng.normal(size=(4, 3, capacity, 2, dim)) * np.linspace(0.2, 2, dim)
        if stored == "int8":
            integers, scales, x = quantized(x)
            return integers, np.where(used[..., None, None], scales, np.nan), x
        x = x.astype(stored)
        return np.where(used[..., None, None], x, np.nan), None, x

    data, scales, exact = zip(*map(cache, dims), strict=True)
    attention = triton(functools.partial(rules.attention, scale=0.1, window=window, backend="triton"))
    out = attention(q, k, v, Cache(*data, *scales, np.int32([1]), lengths))

    assert out.dtype == q.dtype
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        for b, length in enumerate(lengths.clip(0)):
            kv = [np.concatenate([old[b, 1, :length], x[b]], dtype=float) for old, x in zip(exact, (k, v), strict=True)]
            inputs = (x[None] for x in (q[b].astype(float), *kv))
            expected = jax.jit(functools.partial(dense_attention, scale=0.1, causal=True, window=window))(*inputs)
            np.testing.assert_allclose(np.float64(out[b]), expected[0], atol=2 * TOLERANCES[dtype], equal_nan=False)


@pytest.mark.parametrize("float_keys", [False, True])
def test_cubic_codes_and_float_keys(triton, float_keys):
    rng = np.random.default_rng(2)
    q, old = np.float32(rng.normal(size=(1, 1, 1, 64))), np.float32(rng.normal(size=(1, 20, 1, 64)))
    q[..., 3], old[..., 3] = 0, 430
    integers, scales = sx.quant.quantize_cache(old)
    keys, k_scales = (np.float16(old), None) if float_keys else (integers, scales)

    def run(backend, q):
        return sx.quant.attention_int8_hybrid(q, q, q, keys, integers, k_scales, scales, backend=backend)

    actual, expected = (triton(functools.partial(run, backend))(q) for backend in ("triton", "xla"))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


def test_the_public_function_under_vmap_and_grad(triton):
    rng = np.random.default_rng(1)
    qs, k = rng.normal(size=(3, 2, 1, 2, 40)).astype(np.float32), rng.normal(size=(2, 1, 1, 40)).astype(np.float32)
    integers, scales, _ = quantized(rng.normal(size=(2, 50, 1, 40)))

    def run(backend, qs):
        operands = k, k, integers, integers, scales, scales
        options = {"cache_len": np.array([7, 50]), "backend": backend}
        attention = jax.vmap(lambda q: sx.quant.attention_int8_hybrid(q, *operands, **options))
        return attention(qs), jax.grad(lambda qs: jnp.sin(attention(qs)).sum())(qs)

    assert "triton" in [choice.backend for choice in sx.ops.which_backend(functools.partial(run, "triton"), qs)]
    actual, expected = (triton(functools.partial(run, backend))(qs) for backend in ("triton", "xla"))
    np.testing.assert_allclose(actual, expected, atol=2e-5)
