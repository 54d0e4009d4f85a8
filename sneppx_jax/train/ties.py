"""Keep an NNX variable that a model holds in several places as one: tied weights, or a shared random stream.

A pytree has no shared nodes, so `jit` would make independent copies of it. Its places are therefore written into the
variable's metadata, which is part of the pytree's structure.
"""

from collections import Counter

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PyTree

from sneppx_jax._core.trees import is_variable

_TIE = "sneppx_tie"
"""The metadata: the variable's first place and this place, both counted over the flattened model."""


def record(model: PyTree) -> PyTree:
    """A copy of the model in which each shared variable says so."""
    nodes, structure = jax.tree.flatten(restore(model), is_leaf=is_variable)
    uses = Counter(id(node) for node in nodes if is_variable(node))
    first_places: dict[int, int] = {}

    def marked(place: int, node: PyTree) -> PyTree:
        if uses[id(node)] < 2:
            return jax.tree.map(lambda leaf: leaf, node)
        copy = jax.tree.map(jnp.copy, node)  # A buffer that stands twice in a state cannot be donated.
        copy.set_metadata(_TIE, (first_places.setdefault(id(node), place), place))
        return copy

    return jax.tree.unflatten(structure, [marked(place, node) for place, node in enumerate(nodes)])


def repeated(model: PyTree) -> list[bool]:
    """For each leaf, whether it only repeats an earlier one."""
    nodes = jax.tree.leaves(model, is_leaf=is_variable)
    return [_origin(nodes, place) != place for place, node in enumerate(nodes) for _ in jax.tree.leaves(node)]


def has_tied_weights(model: PyTree) -> bool:
    return any(isinstance(node, nnx.Param) and _tie(node) for node in jax.tree.leaves(model, is_leaf=is_variable))


def restore(model: PyTree) -> PyTree:
    """The model with one object for each shared variable, for a call that may update it."""
    nodes, structure = jax.tree.flatten(model, is_leaf=is_variable)
    return jax.tree.unflatten(structure, [nodes[_origin(nodes, place)] for place in range(len(nodes))])


def _origin(nodes: list[PyTree], place: int) -> int:
    """The first place of the node at `place`. The model may have become part of another since it was marked."""
    if (tie := _tie(nodes[place])) is None:
        return place
    first, own = tie
    origin = place - (own - first)
    return origin if origin >= 0 and _tie(nodes[origin]) == (first, first) else place


def _tie(node: PyTree) -> tuple[int, int] | None:
    return node.get_metadata(_TIE, None) if is_variable(node) else None
