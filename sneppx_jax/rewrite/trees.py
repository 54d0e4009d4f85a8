"""Flatten a pytree so that its dicts come back in their own order. JAX sorts their keys."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import jax
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

IsLeaf = Callable[[object], bool]
_Form = tuple[tuple[Hashable, ...] | None, PyTreeDef]
"""A dict's keys and the structure of its values, or None and the structure of another tree."""


def flatten_in_order(tree: PyTree, is_leaf: IsLeaf = lambda node: False) -> tuple[list[PyTree], PyTreeDef]:
    """The leaves, and a structure from which `jax.tree.unflatten` builds the tree again."""
    return jax.tree.flatten(_InOrder(tree, is_leaf), is_leaf)


@jax.tree_util.register_pytree_node_class
@dataclass
class _InOrder:
    """Stands for a tree while it is flattened. Unflattening gives the tree itself."""

    tree: PyTree
    is_leaf: IsLeaf

    def tree_flatten(self) -> tuple[list[PyTree], _Form]:
        keys = tuple(self.tree) if type(self.tree) is dict else None
        contents = self.tree if keys is None else list(self.tree.values())
        nodes, structure = jax.tree.flatten(contents, lambda x: type(x) is dict or self.is_leaf(x))
        children = [_InOrder(x, self.is_leaf) if type(x) is dict else x for x in nodes]
        return children, (keys, structure)

    @staticmethod
    def tree_unflatten(form: _Form, children: Sequence[PyTree]) -> PyTree:
        keys, structure = form
        contents = jax.tree.unflatten(structure, children)
        return contents if keys is None else dict(zip(keys, contents, strict=True))
