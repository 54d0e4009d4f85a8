"""Attention against `jax.nn.dot_product_attention` and PyTorch, each in its own best layout."""

import functools
from typing import Any

import jax
import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import sneppx_jax as sx
from experiments.benchmarks.harness import jitted, matmul_rate, normal, race, report, to_torch, with_backward

HEADS, DIM = 8, 64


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

    def sdpa() -> list[torch.Tensor]:
        out = scaled_dot_product_attention(*inputs, **options)
        gradients = torch.autograd.grad(out, inputs, cotangent) if backward else ()
        return [x.transpose(1, 2) for x in (out, *gradients)]

    timed = (lambda f: with_backward(f, dout, q, k, v)) if backward else (lambda f: jitted(f, q, k, v))
    contenders = {"ours": timed(ours), "JAX": timed(stock), "PyTorch SDPA": sdpa}
    if window:
        blocks = flex_attention.create_block_mask(
            lambda b, h, t, s: (s <= t) & (t - s < window), None, None, length, length, device="cpu"
        )
        flex = torch.compile(flex_attention.flex_attention)
        contenders["compiled FlexAttention"] = lambda: flex(*inputs, block_mask=blocks).transpose(1, 2)
    return race(contenders)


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


if __name__ == "__main__":
    main()
