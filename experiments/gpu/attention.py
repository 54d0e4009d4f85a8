"""Attention beside cuDNN, XLA and PyTorch, each in its own best layout."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import sneppx_jax as sx
from experiments.gpu.timing import Contender, Race, jitted, normal, to_torch
from sneppx_kernels.runtime import dispatch

DIM, TOLERANCE = 128, 5e-2


def _inputs(batch: int, queries: int, keys: int, heads: int, kv_heads: int) -> list[Array]:
    """Queries, keys, values and a cotangent."""
    dtype = jnp.bfloat16 if dispatch.compute_capability() >= 80 else jnp.float16
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)
    return [normal(batch, *shape, DIM, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def _contenders(arrays: list[Array], *, causal: bool, backward: bool) -> dict[str, Contender]:
    def timed(function: Callable[..., Array]) -> Contender:
        def both(q: Array, k: Array, v: Array, dout: Array) -> tuple[Array, ...]:
            out, pullback = jax.vjp(function, q, k, v)
            return out, *pullback(dout)

        return jitted(both, *arrays) if backward else jitted(function, *arrays[:3])

    q, k, v, cotangent = (to_torch(x.swapaxes(1, 2)).requires_grad_(backward) for x in arrays)
    grouped = arrays[0].shape[2] != arrays[1].shape[2]

    def sdpa(backend: SDPBackend) -> list[torch.Tensor]:
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
        gradients = torch.autograd.grad(out, (q, k, v), cotangent) if backward else ()
        return [x.transpose(1, 2) for x in (out, *gradients)]

    ours = functools.partial(sx.ops.attention, causal=causal)
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=causal)
    return {
        "ours, automatic": timed(ours),
        "ours, triton": timed(functools.partial(ours, backend="triton")),
        "ours, cudnn": timed(functools.partial(ours, backend="cudnn")),
        "JAX, cuDNN": timed(functools.partial(stock, implementation="cudnn")),
        "JAX, XLA": timed(functools.partial(stock, implementation="xla")),
        "PyTorch, flash": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
        "PyTorch, cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        "PyTorch, efficient": functools.partial(sdpa, SDPBackend.EFFICIENT_ATTENTION),
    }


def self_attention(batch: int, length: int, heads: int, *, causal: bool, backward: bool) -> Race:
    """The operations are counted as FlashAttention does: two products forward, five backward, half if causal."""
    arrays = _inputs(batch, length, length, heads, heads)
    operations = (7 if backward else 2) * (1 if causal else 2) * batch * heads * length**2 * DIM
    title = f"Attention, {arrays[0].dtype} {arrays[0].shape}{', causal' * causal}{', with backward' * backward}"
    return Race(title, operations, "TFLOP/s", TOLERANCE, _contenders(arrays, causal=causal, backward=backward))


def decoding(batch: int, keys: int, kv_heads: int) -> Race:
    arrays = _inputs(batch, 1, keys, 4 * kv_heads, kv_heads)
    title = f"One query, {arrays[1].dtype} keys {arrays[1].shape}"
    return Race(title, 2 * arrays[1].nbytes, "GB/s", TOLERANCE, _contenders(arrays, causal=False, backward=False))


def int8_decoding(batch: int, keys: int, kv_heads: int) -> Race:
    q, k, v, _ = _inputs(batch, 1, keys, 4 * kv_heads, kv_heads)
    (k8, k_scales), (v8, v_scales) = map(sx.quant.quantize_cache, (k, v))
    cache = k8, v8, k_scales, v_scales

    def ours(backend: Any) -> Contender:
        return jitted(functools.partial(sx.quant.attention_int8_hybrid, backend=backend), q, k[:, :1], v[:, :1], *cache)

    contenders = {"ours, automatic": ours(None), "ours, triton": ours("triton")}
    return Race(f"One query, INT8 cache {k.shape}", sum(x.nbytes for x in cache), "GB/s", TOLERANCE, contenders)
