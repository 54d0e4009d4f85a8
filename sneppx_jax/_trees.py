"""The leaves of a pytree: which take gradients, what they are called, and their size."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

T = TypeVar("T")

Mask = Any
"""One bool, a pytree of bools (a bool may stand for a whole subtree), or a function from the pytree to either."""


def differentiable(leaf: object) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact) if hasattr(leaf, "dtype") else type(leaf) in (float, complex)


def select(tree: PyTree, requires_grad: Mask = True) -> PyTree:
    """`tree` with None in place of every leaf that gets no gradient."""
    # A mask in the shape of an NNX module is callable too, but it is not a leaf.
    if callable(requires_grad) and jax.tree_util.all_leaves([requires_grad]):
        requires_grad = requires_grad(tree)

    def part(wanted: object, subtree: PyTree) -> PyTree:
        if not isinstance(wanted, bool | np.bool):
            raise TypeError(f"requires_grad must hold Python bools, got {wanted!r}")
        return jax.tree.map(lambda x: x if wanted and differentiable(x) else None, subtree)

    try:
        return jax.tree.map(part, requires_grad, tree)
    except ValueError as error:
        raise ValueError(f"requires_grad must have the structure of the pytree it masks: {error}") from None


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
