"""The leaves of a pytree: which take gradients, what they are called, and their size."""

import sys
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

T = TypeVar("T")

Mask = Any
"""One bool, a pytree of bools (a bool may stand for a whole subtree), or a function from the pytree to either."""


def differentiable(leaf: object) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact) if hasattr(leaf, "dtype") else type(leaf) in (float, complex)


def floating(tree: PyTree) -> PyTree:
    """`tree` with None in place of every leaf that cannot be differentiated."""
    return jax.tree.map(lambda leaf: leaf if differentiable(leaf) else None, tree)


def is_instance(node: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that is slow to import, or optional. Before its import there are none."""
    return module in sys.modules and isinstance(node, getattr(sys.modules[module], name))


def is_variable(node: object) -> bool:
    return is_instance(node, "flax.nnx", "Variable")


def merge(tree: T, selected: PyTree) -> T:
    """`selected` with its gaps filled from `tree`."""
    return jax.tree.map(lambda old, new: old if new is None else new, tree, selected)


def dotted(path: jax.tree_util.KeyPath) -> str:
    """A leaf's name, without the `.value` that an NNX variable adds."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def by_name(tree: PyTree, **options: Any) -> dict[str, Any]:
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, **options)}


def nbytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
