"""What a sync computes from the nodes' banks. Every array of `banks` has a leading axis of nodes.

Args:
    banks: The nodes' own banks.
    anchors: The public keys.
    config: The settings, which give the clipping norm.
"""

from __future__ import annotations

import math

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from sneppx_jax._core.norms import row_norms
from sneppx_jax.fm.bank import MemoryBank, hits_per_age, later_duplicate
from sneppx_jax.fm.config import FMConfig
from sneppx_kernels.nearest.rules import nearest
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.scatter.rows import sum_rows

COUNT_WEIGHT = 0.5
"""What an entry adds to its anchor's count, as a multiple of the norm to which values are clipped."""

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
    keys, values, valid = _valid_entries(jax.tree.map(_merge_leading_axes, banks), config)
    weighted_counts = COUNT_WEIGHT * config.clip_norm * valid
    contributions = jnp.column_stack([_clip(values, config), weighted_counts])
    nearest_anchors = nearest(keys, anchors, jnp.ones(len(anchors), bool), backend=backend)
    return sum_rows(contributions, nearest_anchors, len(anchors))


def from_sums(noisy: Sums, noise_std: Array, anchors: Float[Array, "anchors dim"], config: FMConfig) -> MemoryBank:
    """The shared bank: the mean value under each anchor that enough entries chose."""
    chex.assert_shape(noisy, (len(anchors), config.value_size + 1))
    count_weight = COUNT_WEIGHT * config.clip_norm
    counts = noisy[:, -1] / count_weight
    count_std = noise_std / count_weight
    significant = counts > jnp.maximum(SIGNIFICANCE * count_std, 0.5)
    means = noisy[:, :-1] / jnp.maximum(counts, 0.5)[:, None]
    bank = MemoryBank(
        keys=anchors,
        values=_clip(means, config),
        hits=jnp.zeros(len(anchors), jnp.int32),
        age=significant.astype(jnp.int32),
    )

    def add_free_slots(x: Array) -> Array:
        free_slots = 0, config.capacity - len(anchors)
        other_axes = [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, [free_slots, *other_axes])

    return jax.tree.map(add_free_slots, bank)


def merge(banks: MemoryBank, config: FMConfig, backend: BackendName | None = None) -> MemoryBank:
    """The shared bank without privacy: entries with the same key become their mean.

    If they do not all fit, the nodes take turns to give their entry with the most hits per age.
    """
    keys, values, valid = _valid_entries(_interleave(banks), config)
    entries = len(keys)
    groups = _duplicate_groups(keys, valid, backend)
    group_sizes = jax.ops.segment_sum(valid.astype(jnp.int32), groups, entries).astype(keys.dtype)

    def group_means(x: Array) -> Array:
        return sum_rows(x, groups, entries) / jnp.maximum(group_sizes, 1)[:, None]

    empty = MemoryBank.create(config.capacity, config.dim, config.value_size)
    return empty.write(group_means(keys), group_means(values), group_sizes > 0, backend=backend)


def _merge_leading_axes(x: Array) -> Array:
    return x.reshape(-1, *x.shape[2:])


def _interleave(banks: MemoryBank) -> MemoryBank:
    """One bank with an entry of each node in turn. The most used come last, since later rows win in a write."""
    chex.assert_rank(banks.age, 2)
    nodes = jnp.arange(len(banks.age))[None]
    slots = jnp.argsort(hits_per_age(banks), axis=1).T
    return jax.tree.map(lambda x: _merge_leading_axes(x[nodes, slots]), banks)


def _duplicate_groups(keys: Array, valid: Array, backend: BackendName | None) -> Array:
    """For each entry, the last one in its chain of duplicates. Each step of pointer jumping doubles the stride."""

    def jump(_: Array, pointers: Array) -> Array:
        return pointers[pointers]

    return jax.lax.fori_loop(0, len(keys).bit_length(), jump, later_duplicate(keys, valid, backend))


def _valid_entries(entries: MemoryBank, config: FMConfig) -> tuple[Array, Array, Bool[Array, " entries"]]:
    """The keys, the values, and which entries are valid. Those that are free, too large or NaN become zeros."""
    keys = entries.keys.astype(jnp.float32)
    values = entries.values.astype(jnp.float32)
    in_range = jnp.abs(jnp.hstack([keys, values])) <= config.max_magnitude
    valid = entries.filled & in_range.all(1)
    return jnp.where(valid[:, None], keys, 0), jnp.where(valid[:, None], values, 0), valid


def _clip(values: Array, config: FMConfig) -> Array:
    """Shorten each row to an L2 norm of at most `clip_norm`."""
    factors = jnp.minimum(config.clip_norm / row_norms(values), 1)
    return values * factors[:, None]
