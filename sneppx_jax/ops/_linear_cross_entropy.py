"""A language model's head and its loss in one step, a chunk of tokens at a time (Hsu et al. 2024, Liger Kernel).

Args:
    x: The last hidden state of each token.
    weights: The head, as `[classes, width]`.
    labels: The right class for each token.
    mask: True where a token counts. By default all do.
    softcap: Bounds the logits.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax._core.checks import check_array, check_range
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import widen
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax.ops._losses import check_label_range, labels_and_mask
from sneppx_kernels.quant_matmul import rules as stored
from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.rows import rules as rows
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.dispatch import BackendName, is_on_cpu

CHUNK_LOGITS = 1 << 25
"""The logits that exist at a time on a device, unless `FEWEST_ROWS` have more."""

FEWEST_ROWS = 256
"""Each chunk reads all the weights, which fewer rows would not pay for."""


@runtime_checkable
class Quantized(Protocol):
    """`sx.quant.QuantizedWeights`"""

    @property
    def values(self) -> Array: ...

    @property
    def scales(self) -> Array: ...

    @property
    def format(self) -> WeightFormat: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


class _Head(NamedTuple):
    """What is fixed about the product."""

    format: WeightFormat | None
    classes: int
    softcap: float | None
    backend: BackendName | None


class _Tokens(NamedTuple):
    """Each part lies on a device of its own, and has its counted tokens first."""

    x: Float[Array, "*chunks parts rows width"]
    labels: Int[Array, "*chunks parts rows"]
    mask: Bool[Array, "*chunks parts rows"]


Weights = dict[str, Array]
"""The "values", and the "scales" of quantised ones."""


def linear_cross_entropy(
    x: Float[Array, "*batch width"],
    weights: Float[Array, "classes width"] | Quantized,
    labels: Int[Array, "*batch"],
    mask: Bool[Array, "*batch"] | None = None,
    *,
    softcap: float | None = None,
    backend: BackendName | None = None,
) -> Float[Array, ""]:
    """`cross_entropy(x @ weights.T, labels, mask)`, with logits for a few hundred tokens at a time.

    On a CPU, masked tokens get none, and so take no time. A chunk's gradient is computed while its logits exist, so
    nothing is computed twice. The weights may be quantised, or floats of any width; the product is that of
    `sx.quant.matmul`. With `softcap`, the logits are `softcap * tanh(logits / softcap)`.

    >>> loss = linear_cross_entropy(jnp.ones((2, 3)), jnp.zeros((4, 3)), jnp.array([1, 2]))
    >>> print(f"{loss:.4f} {math.log(4):.4f}")
    1.3863 1.3863
    """
    if softcap is not None:
        check_range(0, open_low=True, softcap=softcap)
    loss = _mean_loss(weights, x, labels, mask, softcap, backend)
    check_label_range(labels, mask, classes=weights.shape[0])
    return loss


@one_call("softcap", "backend")
@automatically_sharded
def _mean_loss(
    weights: Array | Quantized,
    x: Array,
    labels: Array,
    mask: Array | None,
    softcap: float | None,
    backend: BackendName | None,
) -> Array:
    *batch, width = check_array("x", x, "*batch width", jnp.floating)
    if isinstance(weights, Quantized):
        classes, _ = check_array("weights", jax.ShapeDtypeStruct(weights.shape, float), "classes width", width=width)
        head = _Head(weights.format, classes, softcap, backend)
        arrays = {"values": weights.values, "scales": weights.scales}
    else:
        classes, _ = check_array("weights", weights, "classes width", jnp.floating, width=width)
        head = _Head(None, classes, softcap, backend)
        arrays = {"values": weights}
    has_mask = mask is not None
    labels, mask = labels_and_mask(labels, mask, tuple(batch), like="x without its last axis")
    if not labels.size:
        return widen(x).sum()

    def mean_loss(x: Array, labels: Array, mask: Array, *weights: Array) -> list[Array]:
        parts = sharding.possible_shards(x) if batch else 1
        tokens = _Tokens(x.reshape(parts, -1, width), labels.reshape(parts, -1), mask.reshape(parts, -1))
        if has_mask:
            tokens = jax.vmap(_counted_first)(tokens)
        total = _total_loss(head, _in_chunks(tokens, classes), dict(zip(arrays, weights, strict=True)))
        return [total / jnp.maximum(mask.sum(), 1).astype(total.dtype)]

    # Inside `shard_map`, this keeps the sums over devices out of branches that only some devices take.
    (loss,) = sharding.on_shards(mean_loss, [x, labels, mask, *arrays.values()], batch_rank=0)
    return loss


def _counted_first(tokens: _Tokens) -> _Tokens:
    """Masked tokens may hold anything, so they become zeros."""
    order = jnp.argsort(~tokens.mask)
    x, labels, mask = (array.at[order].get(unique_indices=True, mode="promise_in_bounds") for array in tokens)
    return _Tokens(jnp.where(mask[:, None], x, 0), labels, mask)


def _in_chunks(tokens: _Tokens, classes: int) -> _Tokens:
    parts, count = tokens.mask.shape
    chunks = math.ceil(count / max(FEWEST_ROWS, CHUNK_LOGITS // max(classes, 1)))
    chunk_rows = math.ceil(count / chunks)

    def cut(array: Array) -> Array:
        widths = [(0, 0), (0, chunks * chunk_rows - count)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, widths).reshape(parts, chunks, chunk_rows, *array.shape[2:]).swapaxes(0, 1)

    return _Tokens(*map(cut, tokens))


def _chunk_loss(head: _Head, chunk: _Tokens, weights: Weights) -> Array:
    """The sum over the chunk's counted tokens."""
    parts, chunk_rows, width = chunk.x.shape
    count = chunk.mask.sum(dtype=jnp.int32)
    scales = weights["scales"][None] if "scales" in weights else None
    logits = stored.product(
        chunk.x.reshape(parts * chunk_rows, width),
        weights["values"][None],
        scales,
        count[None] if parts == 1 else None,  # A CPU's product leaves out the rows after this group.
        jnp.int32(0),
        head.format,
        head.classes,
        head.backend,
    )
    if head.softcap is not None:
        logits = head.softcap * jnp.tanh(widen(logits) / head.softcap)
    mean = rows.cross_entropy(logits, chunk.labels.ravel(), chunk.mask.ravel(), backend=head.backend)
    return mean * count.astype(mean.dtype)


def _loss_and_gradients(
    head: _Head, tokens: _Tokens, weights: Weights, variables: list[str]
) -> tuple[Array, dict[str, Array]]:
    """The total, and its gradients in the `variables`: "x" and the names of `Weights`."""
    Sums = tuple[Array, Weights]

    def add_chunk(sums: Sums, chunk: _Tokens) -> tuple[Sums, Array]:
        def loss_of(changed: dict[str, Array]) -> Array:
            own_weights = {name: changed.get(name, array) for name, array in weights.items()}
            return _chunk_loss(head, chunk._replace(x=changed.get("x", chunk.x)), own_weights)

        arrays = weights | {"x": chunk.x}
        loss, gradients = jax.value_and_grad(loss_of)({name: arrays[name] for name in variables})
        total, of_weights = sums
        of_weights = {name: old + widen(gradients[name]) for name, old in of_weights.items()}
        return (total + loss, of_weights), gradients.get("x", chunk.x)

    def skip_chunk(sums: Sums, chunk: _Tokens) -> tuple[Sums, Array]:
        return sums, jnp.zeros_like(chunk.x)

    def step(sums: Sums, chunk: _Tokens) -> tuple[Sums, Array]:
        return lax.cond(chunk.mask.any(), add_chunk, skip_chunk, sums, chunk)

    total = widen(jnp.zeros_like(tokens.x, shape=()))
    of_weights = {name: widen(jnp.zeros_like(weights[name])) for name in variables if name != "x"}
    skips = len(tokens.x) > 1 and is_on_cpu()  # A branch in a loop makes a GPU wait for its host.
    every_step = step if skips else add_chunk
    (total, of_weights), of_x = lax.scan(every_step, (total, of_weights), tokens)
    return total, of_weights | {"x": of_x}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total_loss(head: _Head, tokens: _Tokens, weights: Weights) -> Array:
    total, _ = _loss_and_gradients(head, tokens, weights, [])
    return total


@functools.partial(_total_loss.defjvp, symbolic_zeros=True)
def _total_loss_jvp(
    head: _Head, primals: tuple[_Tokens, Weights], tangents: tuple[_Tokens, Weights]
) -> tuple[Array, Array]:
    """Frozen weights have no tangent, and so cost no product."""
    of_tokens, of_weights = tangents
    changes = {name: x for name, x in (of_weights | {"x": of_tokens.x}).items() if not isinstance(x, SymbolicZero)}
    total, gradients = _loss_and_gradients(head, *primals, list(changes))
    terms = [(widen(gradients[name]) * widen(change)).sum().astype(total.dtype) for name, change in changes.items()]
    return total, sum(terms, jnp.zeros_like(total))
