"""Nodes, and the controller that holds them with the bank they share and the privacy budget.

Args:
    node_id: The node's number, from 0.
    capacity: The number of slots in its bank.
    dim: The size of a key.
    value_dim: The size of a value. By default `dim`.
    keys: One key, or a batch of them.
    values: A value for each key.
    mask: False for the rows to skip.
    match: The result of `query`.
    x: The inputs, which serve as keys.
    nodes: One for each id.

>>> controller = Controller.create(FMConfig(dim=2, capacity=4))
>>> controller = controller.write(0, jnp.zeros((1, 2)), jnp.full((1, 2), 10.0))
>>> [round(float(controller.forward(node, jnp.zeros(2))[0]), 3) for node in (0, 1)]
[1.0, 0.0]
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax._core.checks import check_array, check_int, check_range, known
from sneppx_jax._core.display import brief_repr
from sneppx_jax.fm.bank import Match, MemoryBank
from sneppx_jax.fm.config import FMConfig
from sneppx_jax.fm.privacy import Budget
from sneppx_kernels.runtime.dispatch import BackendName

NodeId = int | Int[Array, ""]
Keys = Float[Array, "*batch dim"]
Mask = Bool[Array, " *batch"]


class Node(NamedTuple):
    """One member of the federation, with its own bank."""

    node_id: int
    bank: MemoryBank

    @classmethod
    def create(cls, node_id: int, capacity: int, dim: int, value_dim: int | None = None) -> Self:
        """A node with an empty bank."""
        check_int(0, node_id=node_id)
        return cls(node_id, MemoryBank.create(capacity, dim, value_dim))

    def write(self, keys: Keys, values: Float[Array, "*batch value_dim"], mask: Mask | None = None) -> Self:
        """`MemoryBank.write` on the node's bank."""
        return self._replace(bank=self.bank.write(keys, values, mask))


@brief_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Controller:
    """The whole state of a federated memory. A sync fills `shared` and never changes a node's own bank.

    Attributes:
        config: The settings.
        banks: The nodes' own banks. Every array has a leading axis of nodes.
        shared: The bank that the last sync built.
        anchors: The public keys under which a private sync shares values.
        budget: The privacy budget, and what has been spent of it.
        step: How many steps `tick` has counted.
    """

    config: FMConfig = field(metadata={"static": True})
    banks: MemoryBank
    shared: MemoryBank
    anchors: Float[Array, "anchors dim"]
    budget: Budget
    step: Int[Array, ""]

    @classmethod
    def create(cls, config: FMConfig, anchors: Float[Array, "anchors dim"] | None = None, *, shares: int = 1) -> Self:
        """Empty nodes and an unspent privacy budget.

        Args:
            config: The sizes, and the budget for all syncs.
            anchors: The keys under which a private sync shares values. They are published as they are, so they must not
                derive from private entries, and they are found again only if they lie near the real keys. By default
                they are random unit vectors, which sort keys coarsely by direction and which keys with an RMS up to 1
                can hit.
            shares: How many controllers see the same data. Each gets that share of the budget.
        """
        if anchors is None:
            anchors = _random_unit_vectors(min(config.num_anchors, config.capacity), config.dim)
        count, _ = check_array("anchors", anchors, "anchors dim", dim=config.dim)
        finite = known(finite=jnp.isfinite(anchors).all()).get("finite", True)
        if not (finite and 0 < count <= config.capacity):
            raise ValueError(f"anchors must be 1 to capacity={config.capacity} finite rows, got shape {anchors.shape}")
        empty = MemoryBank.create(config.capacity, config.dim, config.value_size)
        return cls(
            config=config,
            banks=jax.tree.map(lambda x: jnp.repeat(x[None], config.num_nodes, 0), empty),
            shared=empty,
            anchors=jnp.asarray(anchors, jnp.float32),
            budget=Budget.create(config.epsilon, config.delta, config.rounds, shares),
            step=jnp.int32(0),
        )

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(Node(number, self.bank(number)) for number in range(self.config.num_nodes))

    def with_nodes(self, nodes: Sequence[Node]) -> Self:
        """Take the banks of nodes that were filled elsewhere, given in the order of their ids."""
        # A traced id cannot be checked, and counts as the right one.
        ids = [known(node_id=node.node_id).get("node_id", number) for number, node in enumerate(nodes)]
        if ids != list(range(self.config.num_nodes)):
            raise ValueError(f"nodes must have the ids 0 to {self.config.num_nodes - 1} in order, got {ids}")
        wanted = self.shared.keys.shape, self.shared.values.shape
        for number, node in enumerate(nodes):
            given = node.bank.keys.shape, node.bank.values.shape
            if given != wanted:
                raise ValueError(f"nodes must have keys and values of shapes {wanted}, but node {number} has {given}")
        banks = [node.bank for node in nodes]
        stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *banks)
        return dataclasses.replace(self, banks=stacked)

    def bank(self, node_id: NodeId) -> MemoryBank:
        """A node's own entries. A traced id that names no node gives an empty bank, and writes to it are dropped."""
        check_int(0, **known(node_id=node_id))
        check_range(0, self.config.num_nodes, **known(node_id=node_id))
        bank = jax.tree.map(lambda x: jnp.asarray(x)[node_id], self.banks)
        exists = (node_id >= 0) & (node_id < self.config.num_nodes)
        return bank._replace(age=jnp.where(exists, bank.age, 0))

    def write(
        self,
        node_id: NodeId,
        keys: Keys,
        values: Float[Array, "*batch value_dim"],
        mask: Mask | None = None,
        *,
        backend: BackendName | None = None,
    ) -> Self:
        """`MemoryBank.write` on a node's bank."""
        bank = self.bank(node_id).write(keys, values, mask, backend=backend)
        return self._with_bank(node_id, bank)

    def record(self, node_id: NodeId, match: Match, mask: Mask | None = None) -> Self:
        """`MemoryBank.record` on a node's bank."""
        bank = self.bank(node_id).record(match, mask)
        return self._with_bank(node_id, bank)

    def query(self, node_id: NodeId, keys: Keys, *, backend: BackendName | None = None) -> Match:
        """The best of a node's own entries and the shared ones. Its own win ties; a shared one has slot -1."""
        both = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), self.bank(node_id), self.shared)
        match = both.query(keys, backend=backend)
        is_own = match.slot < self.config.capacity
        return match._replace(slot=jnp.where(is_own, match.slot, -1))

    def forward(self, node_id: NodeId, x: Keys, *, backend: BackendName | None = None) -> Keys:
        """`blend * x + (1 - blend) * value` where `x` hits an entry, and `x` where it misses."""
        return self.mix(x, self.query(node_id, x, backend=backend))

    def mix(self, x: Keys, match: Match) -> Keys:
        """The second half of `forward`, for a caller who also wants the match."""
        if self.config.value_size != self.config.dim:
            raise ValueError(f"blending needs value_dim to equal dim={self.config.dim}, got {self.config.value_dim}")
        blended = self.config.blend * x + (1 - self.config.blend) * match.value
        return jnp.where(match.hit[..., None], blended.astype(x.dtype), x)

    def _with_bank(self, node_id: NodeId, bank: MemoryBank) -> Self:
        def put(of_all_nodes: Array, of_node: Array) -> Array:
            return jnp.asarray(of_all_nodes).at[node_id].set(of_node, mode="drop", wrap_negative_indices=False)

        return dataclasses.replace(self, banks=jax.tree.map(put, self.banks, bank))


def _random_unit_vectors(count: int, dim: int) -> Float[Array, "count dim"]:
    """The same vectors on every call, so that all controllers of one size agree on them."""
    normal = np.random.RandomState(0).standard_normal((count, dim))
    return jnp.asarray(normal / np.linalg.norm(normal, axis=1, keepdims=True), jnp.float32)
