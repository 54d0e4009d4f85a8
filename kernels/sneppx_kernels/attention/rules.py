"""Reduce attention's options to the operands that every backend takes.

A score is `scale * q . k`, then `softcap * tanh(score / softcap)`, then plus the bias, where -inf hides the key. After
the softmax, `keep` and dropout zero some weights. They change no sum of weights, and the rest are scaled up here.

The results are the output and, as [2, queries, heads], each softmax's largest score and sum, in the backend's units.
In a padded call, the sum is zero just where a query sees no key. The parameter `with_lse` adds the log-sum-exp of the
scores, as [queries, heads]. The parameter `bias_gradient` says that the bias has a tangent, or needs a gradient.
Where the band is known while tracing, the parameter `known_band` repeats it. Where it is also aligned with the
diagonal, `pattern` repeats it as `(causal, window)`, for cuDNN and Splash.

The parameter `padded` is false where the options alone show that every key is seen and every query sees one.

In a padded call, a key that no query sees may hold anything. So may an *idle* query, which sees no key or has a
cotangent of zero, and so may a key that segments, or a mask or a bias with rows, show to idle queries only. None
of these reaches another result or any gradient. A backend on which that guard costs time leaves it out of other calls.
"""

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_kernels.attention import dropout, outputs, xla, xla_passes
from sneppx_kernels.attention.operands import DIFFERENTIABLE, RANKS, Operands
from sneppx_kernels.runtime.derivatives import define_derivatives
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

MAX_WINDOW = 2**30

Window = int | tuple[int, int] | None
"""Keys this many or more positions from a query are hidden. A pair gives the distances before it and after it."""

Output = Float[Array, "batch queries heads value_dim"]
Attended = Output | tuple[Output, Float[Array, "batch queries heads"]]
"""The output, or that and the log-sum-exp."""

_OPTIONS = "softcap", "dropout_rate", "with_lse", "bias_gradient"


def _results(x: Operands, *, with_lse: bool, **_: object) -> list[ShapeDtypeStruct]:
    queries, heads, _dim = x.q.shape
    out = ShapeDtypeStruct((queries, heads, x.v.shape[-1]), x.q.dtype)
    statistics = ShapeDtypeStruct((2, queries, heads), jnp.promote_types(x.q.dtype, jnp.float32))
    lse = ShapeDtypeStruct((queries, heads), statistics.dtype)
    return [out, statistics, lse] if with_lse else [out, statistics]


_forward = Kernel(
    "attention",
    ranks={"x": RANKS},
    results=_results,
    xla=xla.forward,
    tuned={
        "cpu": Implementation("sneppx_kernels.attention.cpu", "forward"),
        "cudnn": Implementation(
            "sneppx_kernels.attention.cudnn",
            "forward",
            default=True,
            ignores=("known_band", "padded", *_OPTIONS),
            has_tangent=False,
        ),
        "splash": Implementation(
            "sneppx_kernels.attention.splash",
            "forward",
            default=True,
            ignores=("padded", "known_band", "dropout_rate", "with_lse", "bias_gradient"),
            has_tangent=False,
        ),
        "triton": Implementation("sneppx_kernels.attention.triton", "forward", has_tangent=False),
        "pallas": Implementation("sneppx_kernels.attention.pallas", "forward", has_tangent=False),
    },
)
_forward.define_xla_lowering(xla_passes.forward)
define_derivatives(
    _forward,
    differentiable=[f"x.{name}" for name in DIFFERENTIABLE],
    result_ranks={"out": 3, "statistics": 3},
    optional_outputs={"lse": 2},
    on_demand={"x.bias": "bias_gradient"},
    backward_lowering=xla_passes.backward,
)


def _reach(causal: bool, window: Window) -> tuple[int | None, int | None]:
    """The first and the last key that a query sees, counted from its own position. None is no limit."""
    if window is None:
        return None, 0 if causal else None
    before, after = window if isinstance(window, tuple) else (window, window)
    return 1 - before, min(after - 1, 0) if causal else after - 1


def _known_band(offset: int, queries: int, keys: int, causal: bool, window: Window) -> tuple[int, int]:
    first, last = _reach(causal, window)

    def shifted(shift: int) -> int:
        return min(max(offset + shift, -queries), keys)

    return -queries if first is None else shifted(first), keys if last is None else shifted(last)


def _traced_band(offset: Array, queries: int, keys: int, causal: bool, window: Window) -> Int[Array, "#batch 2"]:
    def shifted(shift: int) -> Array:
        """`offset + shift`, clipped without overflow to the range in which it still makes a difference."""
        limits = jnp.iinfo(offset.dtype)
        low = max(-queries - shift, limits.min)
        high = min(keys - shift, limits.max)
        return jnp.clip(offset, low, high).astype(jnp.int32) + shift

    first, last = _reach(causal, window)
    band_low = jnp.full(offset.shape, -queries, jnp.int32) if first is None else shifted(first)
    band_high = jnp.full(offset.shape, keys, jnp.int32) if last is None else shifted(last)
    return jnp.stack([band_low, band_high], axis=-1)


def _band(
    q_offset: Array | int | None, queries: int, keys: int, causal: bool, window: Window
) -> tuple[Int[Array, "#batch 2"], tuple[int, int] | None]:
    """The band as an operand, and as a pair of numbers if it is known."""
    if q_offset is None or (not causal and window is None):
        q_offset = keys - queries
    if isinstance(q_offset, int):
        known = _known_band(q_offset, queries, keys, causal, window)
        return jnp.array([known], jnp.int32), known
    return _traced_band(q_offset, queries, keys, causal, window), None


def _leaves_padding(known_band: tuple[int, int] | None, queries: int, keys: int) -> bool:
    """Whether the band may leave a key that no query sees, or a query that sees no key."""
    if known_band is None:
        return True
    low, high = known_band
    return not (low <= min(0, keys - queries) and high >= max(0, keys - queries))


def attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    *,
    scale: float,
    causal: bool = False,
    window: Window = None,
    q_offset: Int[Array, " #batch"] | int | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    segment_ids: tuple[Int[Array, "batch queries"], Int[Array, "batch keys"]] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " #heads"] | None = None,
    dropout_rate: float = 0.0,
    key: PRNGKeyArray | None = None,
    keep: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    uniform_if_blind: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Attended:
    """`sx.ops.attention` without its checks, and with two more options for code that must match a plain softmax.

    Args:
        keep: The weights that dropout keeps, in place of a `key`. They are divided by `1 - dropout_rate`.
        uniform_if_blind: A query that sees no key weighs all keys equally, as it would if hidden scores were replaced
            by a large negative number. This does not go with `key` or `sinks`.
    """
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    band, known_band = _band(q_offset, queries, keys, causal, window)
    x = Operands(q, k, v, band)
    if segment_ids is not None and queries and keys:
        q_segments, k_segments = segment_ids
        x = x._replace(q_segments=q_segments, k_segments=k_segments)
    if dropout_rate and key is not None:
        q_seeds, k_seeds = dropout.seeds(key, batch, queries, heads, keys)
        x = x._replace(q_seeds=q_seeds, k_seeds=k_seeds)
    if keep is not None and queries and keys:
        x = x._replace(keep=jnp.broadcast_to(keep, (*keep.shape[:-1], keys)))
    x, query_bias = _with_mask_and_bias(x, mask, bias)

    on_diagonal = queries == keys and known_band == _known_band(0, queries, keys, causal, window)
    aligned = (on_diagonal and not isinstance(window, tuple)) or (not causal and window is None)
    has_masks = any(option is not None for option in (x.mask, x.k_segments, x.bias))
    padded = has_masks or _leaves_padding(known_band, queries, keys)
    with_lse = return_lse or sinks is not None
    out, statistics, *lse_if_wanted = _forward(
        x,
        scale=scale,
        padded=padded,
        known_band=known_band,
        pattern=(causal, window) if aligned else None,
        softcap=softcap,
        dropout_rate=0.0 if x.q_seeds is None else dropout_rate,
        with_lse=with_lse,
        bias_gradient=False,
        backend=backend,
    )

    blind = statistics[:, 1] == 0 if padded else None
    if query_bias is not None:
        is_hidden = query_bias == -jnp.inf
        out = jnp.where(is_hidden[..., None], 0, out)
        blind = is_hidden if blind is None else blind | is_hidden
    if uniform_if_blind and blind is not None and keys:
        out = outputs.with_uniform_rows(out, blind, x)
    if dropout_rate:
        out = (out.astype(statistics.dtype) / (1 - dropout_rate)).astype(out.dtype)
    if not with_lse:
        return out
    (lse,) = lse_if_wanted
    if query_bias is not None:
        lse = jnp.where(is_hidden, -jnp.inf, lse + query_bias)
    if sinks is not None:
        out, lse = outputs.with_sinks(out, lse, sinks)
    return (out, lse) if return_lse else out


def _with_mask_and_bias(
    x: Operands, mask: Array | None, bias: Array | None
) -> tuple[Operands, Float[Array, "#batch #queries #heads"] | None]:
    """Add those that vary with the key to the operands, and return the others as one bias for each query.

    Spread over the keys, those would take quadratic memory.
    """
    keys = x.k.shape[1]
    wide = jnp.promote_types(x.q.dtype, jnp.float32)
    query_bias = None
    if bias is not None and bias.shape[-1] != keys:
        query_bias = bias[..., 0].swapaxes(1, 2).astype(wide)
    elif bias is not None and bias.size:
        x = x._replace(bias=bias if bias.dtype == x.q.dtype else bias.astype(wide))
    if mask is not None and mask.shape[-1] != keys:
        shown_bias = jnp.zeros((), wide) if query_bias is None else query_bias
        query_bias = jnp.where(mask[..., 0].swapaxes(1, 2), shown_bias, -jnp.inf)
    elif mask is not None and mask.size:
        x = x._replace(mask=mask)
    if query_bias is not None:
        x = x._replace(q=jnp.where(query_bias[..., None] == -jnp.inf, 0, x.q))
    return x, query_bias
