"""Attention beside cuDNN, XLA and PyTorch, each in its own best layout."""

import functools
from collections.abc import Callable

import jax
import torch
from jax import Array
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import sneppx_jax as sx
from experiments.gpu.timing import OURS, Contender, Race, Target, has_torch, jitted, normal, to_torch
from sneppx_jax._tuning.catalogue import half_precision
from sneppx_kernels.runtime import dispatch
from sneppx_kernels.runtime.dispatch import BackendName

DIM, TOLERANCE = 128, 5e-2
_PYTORCH = {
    "PyTorch, flash": SDPBackend.FLASH_ATTENTION,
    "PyTorch, cuDNN": SDPBackend.CUDNN_ATTENTION,
    "PyTorch, efficient": SDPBackend.EFFICIENT_ATTENTION,
}
TARGET = Target("level with the faster of cuDNN and PyTorch", ("JAX, cuDNN", *_PYTORCH))


def _inputs(batch: int, queries: int, keys: int, heads: int, kv_heads: int) -> list[Array]:
    """Queries, keys, values and a cotangent."""
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)
    return [normal(batch, *shape, DIM, dtype=half_precision(), seed=seed) for seed, shape in enumerate(shapes)]


def _contenders(arrays: list[Array], *, causal: bool, backward: bool) -> dict[str, Contender]:
    def timed(function: Callable[..., Array]) -> Contender:
        def both(q: Array, k: Array, v: Array, dout: Array) -> tuple[Array, ...]:
            out, pullback = jax.vjp(function, q, k, v)
            return out, *pullback(dout)

        return jitted(both, *arrays) if backward else jitted(function, *arrays[:3])

    ours = functools.partial(sx.ops.attention, causal=causal)
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=causal)
    is_tpu = dispatch.default_platform() == "tpu"
    backends: list[BackendName] = ["splash", "pallas"] if is_tpu else ["triton", "cudnn"]
    contenders = {"ours, xla": timed(functools.partial(ours, backend="xla")), OURS: timed(ours)}
    contenders |= {f"ours, {backend}": timed(functools.partial(ours, backend=backend)) for backend in backends}
    contenders["JAX, XLA"] = timed(functools.partial(stock, implementation="xla"))
    if not is_tpu:
        contenders["JAX, cuDNN"] = timed(functools.partial(stock, implementation="cudnn"))
    return contenders | (_pytorch(arrays, causal=causal, backward=backward) if has_torch() else {})


def _pytorch(arrays: list[Array], *, causal: bool, backward: bool) -> dict[str, Contender]:
    q, k, v, cotangent = (to_torch(x.swapaxes(1, 2)).requires_grad_(backward) for x in arrays)
    grouped = arrays[0].shape[2] != arrays[1].shape[2]

    def sdpa(backend: SDPBackend) -> list[torch.Tensor]:
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
        gradients = torch.autograd.grad(out, (q, k, v), cotangent) if backward else ()
        return [x.transpose(1, 2) for x in (out, *gradients)]

    return {name: functools.partial(sdpa, backend) for name, backend in _PYTORCH.items()}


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

    def ours(backend: BackendName | None) -> Contender:
        return jitted(functools.partial(sx.quant.attention_int8_hybrid, backend=backend), q, k[:, :1], v[:, :1], *cache)

    contenders = {"ours, xla": ours("xla"), OURS: ours(None), "ours, triton": ours("triton")}
    return Race(f"One query, INT8 cache {k.shape}", sum(x.nbytes for x in cache), "GB/s", TOLERANCE, contenders)


def races(small: bool) -> list[Callable[[], Race]]:
    """The backward pass comes first, in case time runs out."""
    length, heads, keys = (16, 1, 64) if small else (4096, 16, 32768)
    cache = (1, keys, 1) if small else (8, keys, 8)
    race = functools.partial(self_attention, heads=heads)
    first: list[Callable[[], Race]] = [
        functools.partial(race, 1 if small else 4, length, causal=True, backward=True),
        functools.partial(decoding, *cache),
        functools.partial(int8_decoding, *cache),
    ]
    forward = [(4, length, True), (4, length, False), (16, length // 4, True), (1, 2 * length, True)]
    rest = [functools.partial(race, batch, tokens, causal=causal, backward=False) for batch, tokens, causal in forward]
    return first if small else [*first, *rest]
