"""The new tokens, `q`, `k` and `v`, are [new, heads or kv_heads, dim] in one example. They follow the cached ones."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.attention.cached import xla
from sneppx_kernels.attention.operands import Cache
from sneppx_kernels.runtime.batch import common_batch, over_batch
from sneppx_kernels.runtime.dispatch import Implementation, is_on_cpu
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.runtime.operands import Operand

FEW_TOKENS = 8
"""With more new tokens than this, the tiled attention kernels pay. Only a CPU's forward pass needs no copy."""

_forward = Kernel(
    "cached_attention",
    ranks={"q": 3, "k": 3, "v": 3, "cache": Cache(k=4, v=4, k_scales=4, v_scales=4, layer=0, length=0)},
    results=lambda q, k, v, cache, **_: [ShapeDtypeStruct((*q.shape[:2], v.shape[2]), q.dtype)],
    xla=xla.forward,
    tuned={name: Implementation(f"sneppx_kernels.attention.cached.{name}", "forward") for name in ("cpu", "triton")},
)


def attention(
    q: Array, k: Array, v: Array, cache: Cache, *, scale: float, window: int | None, backend: str | None
) -> Array:
    """Each array has one batch axis."""

    def in_place(*operands: Operand) -> Array:
        return _forward(*operands, scale=scale, window=window, backend=backend)[0]

    def on_a_copy(*operands: Operand) -> Array:
        tiled = functools.partial(xla.forward, scale=scale, window=window, attention_backend=None)
        return over_batch(tiled, common_batch(1, *operands), *jax.tree.map(jnp.asarray, operands))[0]

    if backend is not None or q.shape[1] <= FEW_TOKENS:
        return in_place(q, k, v, cache)
    if not is_on_cpu():
        return on_a_copy(q, k, v, cache)
    attend = jax.custom_jvp(in_place)
    attend.defjvp(functools.partial(jax.jvp, on_a_copy))
    return attend(q, k, v, cache)
