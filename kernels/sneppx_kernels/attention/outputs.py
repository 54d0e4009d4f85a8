"""The options that only change what the kernel gives, so that no backend has to know them."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from sneppx_kernels.attention.nonfinite import broken, zeroed
from sneppx_kernels.attention.operands import Operands


def with_uniform_rows(out: Array, rows: Bool[Array, "#batch #queries #heads"], x: Operands) -> Array:
    """Replace these rows of the output by what equal weights on all keys give."""
    heads = out.shape[2]
    _, keys, kv_heads, _ = x.v.shape
    wide = jnp.promote_types(out.dtype, jnp.float32)

    def for_each_head(values: Array) -> Array:
        return jnp.repeat(values, heads // kv_heads, axis=2)

    if x.keep is None:
        mean = x.v.mean(1, dtype=wide, keepdims=True).astype(out.dtype)
        return jnp.where(rows[..., None], for_each_head(mean), out)

    @jax.checkpoint
    def replace(out: Array, v: Array) -> Array:
        sums = jnp.matmul(x.keep.astype(v.dtype), for_each_head(v).swapaxes(1, 2), preferred_element_type=wide)
        return jnp.where(rows[..., None], (sums / keys).swapaxes(1, 2).astype(out.dtype), out)

    def replace_if_any(out: Array, v: Array) -> Array:
        return lax.cond(rows.any(), replace, lambda out, _: out, out, v)

    # The product costs half as much as the attention, and few calls have such a row. But a branch stalls a GPU.
    return lax.platform_dependent(out, x.v, cpu=replace_if_any, default=replace)


def with_sinks(out: Array, lse: Array, sinks: Array) -> tuple[Array, Array]:
    """Add to each softmax a score that has no value. It takes its share of the weight from all keys alike."""
    sinks = sinks.astype(lse.dtype)[None, None]
    # The other rows see no key, or are padding whose NaN must not reach the gradient in the sinks.
    is_plain = jnp.isfinite(lse) & ~broken(out)
    plain_lse = jnp.where(is_plain, lse, 0)
    share = jax.nn.sigmoid(plain_lse - sinks)
    out = jnp.where(is_plain[..., None], (zeroed(out) * share[..., None]).astype(out.dtype), out)
    other_lse = jnp.where(lse == -jnp.inf, sinks, lse)
    return out, jnp.where(is_plain, jnp.logaddexp(plain_lse, sinks), other_lse)
