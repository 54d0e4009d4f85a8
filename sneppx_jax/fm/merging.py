"""What a sync computes from the nodes' banks. Every array of `banks` has a leading axis of nodes."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from sneppx_jax._norms import row_norms
from sneppx_jax.fm.bank import MemoryBank, later_twin
from sneppx_jax.fm.config import FMConfig
from sneppx_kernels.nearest.rules import nearest
from sneppx_kernels.runtime.dispatch import BackendName

COUNT_WEIGHT = 0.5
"""What an entry adds to its anchor's count, in clips."""

SIGNIFICANCE = 4.0
"""An anchor is shared only if its count is this many standard deviations of the noise above 0."""

Sums = Float[Array, "anchors value_dim+1"]


def sensitivity(config: FMConfig) -> float:
    """How far one entry can move the whole of `anchor_sums`, in L2 norm."""
    return config.clip_norm * math.hypot(1, COUNT_WEIGHT)


def anchor_sums(
    banks: MemoryBank, anchors: Float[Array, "anchors dim"], config: FMConfig, backend: BackendName | None = None
) -> Sums:
    """For each anchor, the sum of the clipped values whose keys lie nearest to it, and then their weighted count.

    These are the numbers before noise. Each entry's part depends on that entry alone.
    """
    keys, values, sound = _sound(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), banks), config)
    parts = jnp.column_stack([_clip(values, config), COUNT_WEIGHT * config.clip_norm * sound])
    chosen = nearest(keys, anchors, jnp.ones(len(anchors), bool), backend=backend)
    return jax.ops.segment_sum(parts, chosen, len(anchors))


def from_sums(noisy: Sums, noise_std: Array, anchors: Float[Array, "anchors dim"], config: FMConfig) -> MemoryBank:
    """The shared bank: the mean value under each anchor that enough entries chose."""
    counts, count_std = (x / (COUNT_WEIGHT * config.clip_norm) for x in (noisy[:, -1], noise_std))
    kept = counts > jnp.maximum(SIGNIFICANCE * count_std, 0.5)
    means = _clip(noisy[:, :-1] / jnp.maximum(counts, 0.5)[:, None], config)
    bank = MemoryBank(anchors, means, jnp.zeros(len(kept), jnp.int32), kept.astype(jnp.int32))
    return jax.tree.map(lambda x: jnp.pad(x, [(0, config.capacity - len(x))] + [(0, 0)] * (x.ndim - 1)), bank)


def merge(banks: MemoryBank, config: FMConfig, backend: BackendName | None = None) -> MemoryBank:
    """The shared bank without privacy: entries with the same key become their mean.

    If they do not all fit, the nodes take turns to give their entry with the most hits per age.
    """
    order = jnp.argsort(jnp.where(banks.filled, banks.hits / banks.age, -1), axis=1)
    pool = jax.tree.map(lambda x: x[jnp.arange(len(x))[None], order.T].reshape(-1, *x.shape[2:]), banks)
    keys, values, sound = _sound(pool, config)

    # Follow each chain of twins to its last entry, doubling the stride.
    groups = jax.lax.fori_loop(0, len(keys).bit_length(), lambda _, to: to[to], later_twin(keys, sound, backend))
    sizes = jax.ops.segment_sum(sound.astype(keys.dtype), groups, len(keys))
    keys, values = (jax.ops.segment_sum(x, groups, len(x)) / jnp.maximum(sizes, 1)[:, None] for x in (keys, values))
    empty = MemoryBank.create(config.capacity, config.dim, config.value_size)
    return empty.write(keys, values, sizes > 0, backend=backend)


def _sound(entries: MemoryBank, config: FMConfig) -> tuple[Array, Array, Bool[Array, " entries"]]:
    """Keys and values with zeros for the entries that are free, too large or NaN, and which are left."""
    keys, values = (x.astype(jnp.float32) for x in (entries.keys, entries.values))
    sound = entries.filled & (jnp.abs(jnp.hstack([keys, values])) <= config.max_magnitude).all(1)
    return jnp.where(sound[:, None], keys, 0), jnp.where(sound[:, None], values, 0), sound


def _clip(values: Array, config: FMConfig) -> Array:
    return values * jnp.minimum(config.clip_norm / row_norms(values), 1)[:, None]
