"""Attention against `jax.nn.dot_product_attention` and PyTorch, each in its own best layout."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import sneppx_jax as sx
from experiments.benchmarks.harness import Contender, jitted, matmul_rate, normal, race, report, to_torch, with_backward

HEADS, DIM = 8, 64


def _sdpa(inputs: list[torch.Tensor], cotangent: torch.Tensor | None, **options: Any) -> Contender:
    def run() -> list[torch.Tensor]:
        out = scaled_dot_product_attention(*inputs, **options)
        gradients = () if cotangent is None else torch.autograd.grad(out, inputs, cotangent)
        return [x.transpose(1, 2) for x in (out, *gradients)]

    return run


def compare(length: int, *, backward: bool = False, window: int | None = None, queries: int = 0) -> dict[str, float]:
    """Causal self-attention, or the last `queries` (0 or 1) of it."""
    q, dout = (normal(1, queries or length, HEADS, DIM, seed=seed) for seed in (0, 1))
    k, v = (normal(1, length, HEADS, DIM, seed=seed) for seed in (2, 3))
    ours = functools.partial(sx.ops.attention, causal=True, window=window)
    sides = None if window is None else (window - 1, 0)
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=not queries, local_window_size=sides)

    *inputs, cotangent = (to_torch(x.swapaxes(1, 2), backward) for x in (q, k, v, dout))
    options: dict[str, Any] = {"is_causal": not queries}
    if window:
        seen = torch.ones(length, length).tril().triu(1 - window)
        options = {"attn_mask": seen.log()}

    sdpa = _sdpa(inputs, cotangent if backward else None, **options)
    timed = (lambda f: with_backward(f, dout, q, k, v)) if backward else (lambda f: jitted(f, q, k, v))
    contenders = {"ours": timed(ours), "JAX": timed(stock), "PyTorch SDPA": sdpa}
    if window:
        blocks = flex_attention.create_block_mask(
            lambda b, h, t, s: (s <= t) & (t - s < window), None, None, length, length, device="cpu"
        )
        flex = torch.compile(flex_attention.flex_attention)
        contenders["compiled FlexAttention"] = lambda: flex(*inputs, block_mask=blocks).transpose(1, 2)
    return race(contenders)


def compare_option(name: str, length: int = 1024) -> dict[str, float]:
    """With the backward pass, and a mask or a bias that all heads share, or dropout."""
    q, k, v, dout = (normal(1, length, HEADS, DIM, seed=seed) for seed in range(4))
    *inputs, cotangent = (to_torch(x.swapaxes(1, 2), True) for x in (q, k, v, dout))
    noise = normal(length, length, seed=4)
    tables = {
        "random mask": noise > -1,
        "bias": noise,
        "causal mask as a bias": jnp.where(jnp.tri(length, dtype=bool), 0, -1e9).astype(jnp.float32),
    }
    if name == "dropout":
        ours = functools.partial(sx.ops.attention, dropout_rate=0.1, key=jax.random.key(0))
        options: dict[str, Any] = {"dropout_p": 0.1}
    else:
        table = tables[name]
        ours = functools.partial(sx.ops.attention, **{"mask" if table.dtype == bool else "bias": table})
        options = {"attn_mask": to_torch(table)}
    contenders = {"ours": with_backward(ours, dout, q, k, v), "PyTorch SDPA": _sdpa(inputs, cotangent, **options)}
    return race(contenders, unchecked=["PyTorch SDPA"] if name == "dropout" else [])


def compare_cached(batch: int, cached: int, new: int, cache_dtype: str) -> tuple[dict[str, float], int]:
    """All layers of SmolLM2-135M over a KV cache, and the bytes that it holds. PyTorch's cache is float32."""
    layers, heads, kv_heads = 30, 9, 3
    dtype = "bfloat16" if cache_dtype == "bfloat16" else "float32"
    q = normal(batch, new, heads, DIM).astype(dtype)
    k, v = (normal(batch, cached + new, kv_heads, DIM, seed=seed).astype(dtype) for seed in (1, 2))
    cache = sx.lm.KVCache.empty(batch, cached + new, kv_heads, DIM, cache_dtype, layers=layers)

    def every_layer(cache: sx.lm.KVCache, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[sx.lm.KVCache, jax.Array]:
        def attend(layer: int, state: tuple[sx.lm.KVCache, jax.Array]) -> tuple[sx.lm.KVCache, jax.Array]:
            out, cache = state[0].attend(q, k, v, layer=layer)
            return cache, state[1] + out.astype(jnp.float32) / layers

        return jax.lax.fori_loop(0, layers, attend, (cache, jnp.zeros(q.shape)))

    step = jax.jit(every_layer, donate_argnums=0)
    if cached:
        cache, _ = step(cache, k[:, :cached], k[:, :cached], v[:, :cached])
    cache = cache.advanced(cached)
    new_k = k[:, cached:]
    new_v = v[:, cached:]

    def ours() -> jax.Array:
        nonlocal cache
        cache, out = step(cache, q, new_k, new_v)
        return out.block_until_ready()

    def their_layout(x: jax.Array) -> torch.Tensor:
        return to_torch(x.astype(jnp.float32).swapaxes(1, 2)).to(getattr(torch, dtype))

    their_q = their_layout(q)
    if new == 1:  # As rows of one key head, a group's queries share each read of the cache.
        their_q = their_q.reshape(batch, kv_heads, -1, DIM)
    their_cache = [(their_layout(k), their_layout(v)) for _ in range(layers)]

    def sdpa() -> torch.Tensor:
        for keys, values in their_cache:
            out = scaled_dot_product_attention(their_q, keys, values, is_causal=new > 1, enable_gqa=True)
        return out.reshape(batch, heads, new, DIM).transpose(1, 2)

    seconds = race({"ours": ours, "PyTorch SDPA": sdpa}, tolerance=2e-4 if cache_dtype == "float32" else 2e-2)
    return seconds, sum(x.nbytes for x in jax.tree.leaves(cache))


def main() -> None:
    rate = matmul_rate()
    print(f"{HEADS} heads of {DIM}")
    for backward, products in ((False, 2), (True, 7)):
        for length in (1, 2, 7, 16, 64, 128, 333, 1024, 2048, 4096, 8192)[: -1 if backward else None]:
            seconds = compare(length, backward=backward)
            useful = products * HEADS * DIM * length * (length + 1) / seconds["ours"]
            report(
                f"causal, {length}" + ", with backward" * backward,
                seconds,
                f"{useful / rate:.0%} of the best dense rate",
            )
    report("window of 256, 4096", compare(4096, window=256))
    for length in (128, 8192):
        report(f"one query, {length} keys", compare(length, queries=1))
    for name in ("random mask", "bias", "causal mask as a bias", "dropout"):
        report(f"{name}, 1024, with backward", compare_option(name))

    print("30 layers of 9 heads and 3 key heads, through a KV cache")
    for batch, cached in ((1, 4096), (16, 128)):
        for cache_dtype in ("float32", "float16", "int8"):
            seconds, size = compare_cached(batch, cached, 1, cache_dtype)
            report(f"decode {batch} at {cached}, {cache_dtype}", seconds, f"{size / seconds['ours'] / 1e9:.0f} GB/s")
    for new in (512, 2048):
        for cache_dtype in ("float32", "bfloat16"):
            seconds, _ = compare_cached(1, 0, new, cache_dtype)
            useful = 2 * 30 * 9 * DIM * new * (new + 1) / seconds["ours"]
            report(f"prefill {new}, {cache_dtype}", seconds, f"{useful / rate:.0%} of the best dense rate")


if __name__ == "__main__":
    main()
