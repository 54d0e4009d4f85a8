"""The memory bank: a fixed number of key-value entries, queried and written in batches.

Args:
    capacity: The number of slots.
    dim: The size of a key.
    value_dim: The size of a value. By default `dim`.
    keys: One key, or a batch of them.
    values: A value for each key.
    mask: False for the rows to skip.
    match: The result of `query`.

>>> bank = MemoryBank.create(capacity=8, dim=2).write(jnp.array([[1.0, 0.0]]), jnp.array([[5.0, 6.0]]))
>>> match = bank.query(jnp.array([[1.0, 0.0], [9.0, 9.0]]))
>>> match.value.tolist(), match.hit.tolist()
([[5.0, 6.0], [0.0, 0.0]], [True, False])
"""

from __future__ import annotations

from typing import NamedTuple, Self

import chex
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax._core.checks import check_array, check_broadcast, check_int, check_range
from sneppx_jax._core.display import brief_repr
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_kernels.nearest.rules import MAX_KEYS, nearest
from sneppx_kernels.runtime.dispatch import BackendName

HIT = 0.5
"""The similarity from which a query hits."""

SAME = 0.95
"""The similarity above which two keys are the same entry."""

_MAX_COUNT = 2**30
"""Hits and ages stop here, so that they never overflow."""


class Match(NamedTuple):
    """The nearest entry to each key of a query."""

    value: Float[Array, "*batch value_dim"]  # Zeros on a miss.
    similarity: Float[Array, " *batch"]  # Of the nearest key, even on a miss; 0 if there is none.
    slot: Int[Array, " *batch"]  # -1 on a miss.

    @property
    def hit(self) -> Bool[Array, " *batch"]:
        return self.similarity >= HIT


@brief_repr
class MemoryBank(NamedTuple):
    """A fixed number of slots for keys and values. A write returns a new bank."""

    keys: Float[Array, "capacity dim"]
    values: Float[Array, "capacity value_dim"]
    hits: Int[Array, " capacity"]
    age: Int[Array, " capacity"]  # Writes to the bank since the entry came, its own included. 0 marks a free slot.

    @classmethod
    def create(cls, capacity: int, dim: int, value_dim: int | None = None) -> Self:
        """An empty float32 bank."""
        value_dim = dim if value_dim is None else value_dim
        check_int(1, capacity=capacity, dim=dim, value_dim=value_dim)
        check_range(1, MAX_KEYS + 1, capacity=capacity)
        return cls(
            keys=jnp.zeros((capacity, dim), jnp.float32),
            values=jnp.zeros((capacity, value_dim), jnp.float32),
            hits=jnp.zeros(capacity, jnp.int32),
            age=jnp.zeros(capacity, jnp.int32),
        )

    @property
    def filled(self) -> Bool[Array, " capacity"]:
        return self.age > 0

    @automatically_sharded
    def query(self, keys: Float[Array, "*batch dim"], *, backend: BackendName | None = None) -> Match:
        """Each key's best entry, by the similarity 1 / (1 + squared distance / dim). Below 0.5 it is a miss."""
        check_array("keys", keys, "*batch dim", dim=self.keys.shape[-1])
        return _query(self, keys, backend)

    def record(self, match: Match, mask: Bool[Array, " *batch"] | None = None) -> Self:
        """Count a query's hits, which protect their entries from eviction."""
        slots = match.slot if mask is None else jnp.where(mask, match.slot, -1)
        hits = self.hits.at[slots.ravel()].add(1, mode="drop", wrap_negative_indices=False)
        return self._replace(hits=jnp.minimum(hits, _MAX_COUNT))

    def write(
        self,
        keys: Float[Array, "*batch dim"],
        values: Float[Array, "*batch value_dim"],
        mask: Bool[Array, " *batch"] | None = None,
        *,
        backend: BackendName | None = None,
    ) -> "MemoryBank":
        """Store rows: each replaces an entry more similar than 0.95, or fills a free slot, or evicts an entry.

        The entry with the fewest hits per age goes first, and among equals the oldest. Later rows win over earlier
        ones that have the same key or leave them no room. Rows that are masked or not finite are skipped.
        """
        *batch, dim = check_array("keys", keys, "*batch dim", dim=self.keys.shape[-1])
        *value_batch, value_dim = check_array("values", values, "*batch value_dim", value_dim=self.values.shape[-1])
        if value_batch != batch:
            raise ValueError(f"values must have a row for each of the keys {keys.shape}, got shape {values.shape}")
        mask = check_broadcast("mask", jnp.array(True) if mask is None else mask, tuple(batch), jnp.bool)
        if keys.size == 0:
            return self
        rows = _Rows(keys.reshape(-1, dim), values.reshape(-1, value_dim), jnp.broadcast_to(mask, batch).ravel())
        return _write(self, rows, backend)


class _Rows(NamedTuple):
    """What a write is given. As one argument, it does not shard the bank as the rows are sharded."""

    keys: Float[Array, "rows dim"]
    values: Float[Array, "rows value_dim"]
    mask: Bool[Array, " rows"]


def hits_per_age(bank: MemoryBank) -> Float[Array, " capacity"]:
    """How much each entry is used, and so how well it is protected from eviction. It is -1 for a free slot."""
    return jnp.where(bank.filled, bank.hits / jnp.maximum(bank.age, 1), -1)


def closest(
    queries: Array, keys: Array, present: Array, first: Array | None = None, backend: BackendName | None = None
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """For each query, the slot of the nearest present key from `first` on, and its similarity; or -1 and 0."""
    chex.assert_shape(queries, (None, keys.shape[1]))
    chex.assert_shape(present, (len(keys),))
    slots = nearest(queries, keys, present, first, backend=backend)
    mean_square = ((queries - keys[slots]) ** 2).mean(1)
    mean_square = jnp.nan_to_num(mean_square, nan=jnp.inf)
    return slots, jnp.where(slots >= 0, 1 / (1 + mean_square), 0)


def later_duplicate(keys: Array, present: Array, backend: BackendName | None = None) -> Int[Array, " rows"]:
    """For each row, the nearest later one with the same key, or else itself."""
    row_numbers = jnp.arange(len(keys), dtype=jnp.int32)
    later_rows, similarity = closest(keys, keys, present, row_numbers + 1, backend)
    return jnp.where(similarity > SAME, later_rows, row_numbers)


@one_call("backend")
def _query(bank: MemoryBank, keys: Array, backend: BackendName | None) -> Match:
    *batch, dim = keys.shape
    slots, similarity = closest(keys.reshape(-1, dim), bank.keys, bank.filled, backend=backend)
    slots = jnp.where(similarity >= HIT, slots, -1).reshape(batch)
    values = jnp.where(slots[..., None] >= 0, bank.values[slots], 0)
    return Match(values, similarity.reshape(batch), slots)


@automatically_sharded
@one_call("backend")
def _write(bank: MemoryBank, rows: _Rows, backend: BackendName | None) -> MemoryBank:
    chex.assert_equal_shape_prefix(list(rows), 1)
    keys = rows.keys.astype(bank.keys.dtype)
    values = rows.values.astype(bank.values.dtype)
    row_numbers = jnp.arange(len(keys), dtype=jnp.int32)
    capacity = len(bank.keys)
    no_slot = capacity  # A scatter drops this index.

    usable = rows.mask & jnp.isfinite(keys).all(1) & jnp.isfinite(values).all(1)
    usable &= later_duplicate(keys, usable, backend) == row_numbers

    # `source` is the row that each slot takes, or -1. Of the rows that match one entry, the last replaces it.
    nearest_slots, similarity = closest(keys, bank.keys, bank.filled, backend=backend)
    matched_slots = jnp.where(usable & (similarity > SAME), nearest_slots, no_slot)
    source = jnp.full(capacity, -1, jnp.int32).at[matched_slots].max(row_numbers, mode="drop")
    replaced = source >= 0

    # The other rows take free slots, and then evict entries. If they do not all fit, the first ones are left out.
    replacing_rows = source.at[matched_slots].get(mode="fill", fill_value=-1)
    needs_slot = usable & (replacing_rows != row_numbers)
    worth = jnp.where(replaced, jnp.inf, hits_per_age(bank))
    eviction_order = jnp.lexsort((-bank.age, worth))
    left_out = jnp.maximum(needs_slot.sum() - (~replaced).sum(), 0)
    rank = needs_slot.cumsum() - 1 - left_out
    new_slots = jnp.where(needs_slot & (rank >= 0), eviction_order[rank], no_slot)
    source = source.at[new_slots].set(row_numbers, mode="drop")

    written = source >= 0
    is_new_entry = written & ~replaced
    return MemoryBank(
        keys=jnp.where(written[:, None], keys[source], bank.keys),
        values=jnp.where(written[:, None], values[source], bank.values),
        hits=jnp.where(is_new_entry, 0, bank.hits),
        age=jnp.where(is_new_entry, 1, jnp.minimum(bank.age + bank.filled, _MAX_COUNT)),
    )
