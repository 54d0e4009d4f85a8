"""The memory bank: a fixed number of key-value entries, queried and written in batches.

>>> bank = MemoryBank.create(capacity=8, dim=2).write(jnp.array([[1.0, 0.0]]), jnp.array([[5.0, 6.0]]))
>>> match = bank.query(jnp.array([[1.0, 0.0], [9.0, 9.0]]))
>>> match.value.tolist(), match.hit.tolist()
([[5.0, 6.0], [0.0, 0.0]], [True, False])
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax._checks import check_array, check_broadcast, check_int, check_range
from sneppx_jax._eager import one_call
from sneppx_jax._sharding import automatically_sharded
from sneppx_kernels.nearest.rules import MAX_KEYS, nearest
from sneppx_kernels.runtime.dispatch import BackendName

HIT, SAME = 0.5, 0.95
"""The similarity from which a query hits, and the one above which two keys are the same entry."""

_MAX_COUNT = 2**30


class Match(NamedTuple):
    """The nearest entry to each key of a query."""

    value: Float[Array, "*batch value_dim"]  # Zeros on a miss.
    similarity: Float[Array, " *batch"]  # Of the nearest key, even on a miss; 0 if there is none.
    slot: Int[Array, " *batch"]  # -1 on a miss.

    @property
    def hit(self) -> Bool[Array, " *batch"]:
        return self.similarity >= HIT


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
        keys, values = (jnp.zeros((capacity, size), jnp.float32) for size in (dim, value_dim))
        return cls(keys, values, jnp.zeros(capacity, jnp.int32), jnp.zeros(capacity, jnp.int32))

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
        if check_array("values", values, "*batch value_dim", value_dim=self.values.shape[-1])[:-1] != tuple(batch):
            raise ValueError(f"values must have a row for each of the keys {keys.shape}, got shape {values.shape}")
        mask = check_broadcast("mask", jnp.array(True) if mask is None else mask, tuple(batch), jnp.bool)
        rows = keys.reshape(-1, dim), values.reshape(-1, values.shape[-1]), jnp.broadcast_to(mask, batch).ravel()
        return _write(self, rows, backend) if keys.size else self


def closest(
    queries: Array, keys: Array, present: Array, first: Array | None = None, backend: BackendName | None = None
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """The nearest present key from `first` on, and its similarity, which is computed from the difference itself."""
    slots = nearest(queries, keys, present, first, backend=backend)
    squared = jnp.nan_to_num(((queries - keys[slots]) ** 2).mean(1), nan=jnp.inf)
    return slots, jnp.where(slots >= 0, 1 / (1 + squared), 0)


def later_twin(keys: Array, present: Array, backend: BackendName | None = None) -> Int[Array, " rows"]:
    """For each row the nearest later one with the same key, or else itself."""
    rows = jnp.arange(len(keys), dtype=jnp.int32)
    twins, similarity = closest(keys, keys, present, rows + 1, backend)
    return jnp.where(similarity > SAME, twins, rows)


@one_call("backend")
def _query(bank: MemoryBank, keys: Array, backend: BackendName | None) -> Match:
    slots, similarity = closest(keys.reshape(-1, keys.shape[-1]), bank.keys, bank.filled, backend=backend)
    slots, similarity = (x.reshape(keys.shape[:-1]) for x in (jnp.where(similarity >= HIT, slots, -1), similarity))
    return Match(jnp.where(slots[..., None] >= 0, bank.values[slots], 0), similarity, slots)


@automatically_sharded
@one_call("backend")
def _write(bank: MemoryBank, batch: tuple[Array, Array, Array], backend: BackendName | None) -> MemoryBank:
    keys, values = batch[0].astype(bank.keys.dtype), batch[1].astype(bank.values.dtype)
    rows, capacity = jnp.arange(len(keys), dtype=jnp.int32), len(bank.keys)
    live = batch[2] & jnp.isfinite(keys).all(1) & jnp.isfinite(values).all(1)
    live &= later_twin(keys, live, backend) == rows

    # `source` is the row that each slot takes, or -1. Of the rows that match one entry, the last replaces it.
    slots, similarity = closest(keys, bank.keys, bank.filled, backend=backend)
    slots = jnp.where(live & (similarity > SAME), slots, capacity)
    source = jnp.full(capacity, -1, jnp.int32).at[slots].max(rows, mode="drop")
    replaced = source >= 0
    new = live & (source.at[slots].get(mode="fill", fill_value=-1) != rows)

    worth = jnp.where(replaced, jnp.inf, jnp.where(bank.filled, bank.hits / jnp.maximum(bank.age, 1), -1))
    victims = jnp.lexsort((-bank.age, worth))
    place = new.cumsum() - 1 - jnp.maximum(new.sum() - (~replaced).sum(), 0)
    source = source.at[jnp.where(new & (place >= 0), victims[place], capacity)].set(rows, mode="drop")

    written = source >= 0
    fresh = written & ~replaced
    return MemoryBank(
        keys=jnp.where(written[:, None], keys[source], bank.keys),
        values=jnp.where(written[:, None], values[source], bank.values),
        hits=jnp.where(fresh, 0, bank.hits),
        age=jnp.where(fresh, 1, jnp.minimum(bank.age + bank.filled, _MAX_COUNT)),
    )
