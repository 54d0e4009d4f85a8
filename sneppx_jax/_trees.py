"""The leaves of a pytree: which take gradients, what they are called, and their size."""

import sys
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

T = TypeVar("T")

Mask = Any
"""One bool, a pytree of bools (a bool may stand for a whole subtree), or a function from the pytree to either."""

_BATCH_STATS = jax.tree_util.DictKey("batch_stats")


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


def parameters(tree: PyTree) -> PyTree:
    """`tree` with None in place of every leaf that gradients do not train.

    Besides integers and keys, these are NNX variables other than `nnx.Param`, Linen's batch statistics, and the
    Python numbers of Equinox modules, such as a dropout rate.
    """

    def is_special(node: object) -> bool:
        return is_variable(node) or is_instance(node, "equinox", "Module")

    def keep(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        is_state = is_variable(node) and not is_instance(node, "flax.nnx", "Param")
        if is_state or _BATCH_STATS in path:
            return jax.tree.map(lambda _: None, node)
        if is_instance(node, "equinox", "Module"):
            node = jax.tree.map(lambda leaf: leaf if hasattr(leaf, "dtype") else None, node)
        return floating(node)

    return jax.tree.map_with_path(keep, tree, is_leaf=is_special)


def select(tree: PyTree, requires_grad: Mask = True) -> PyTree:
    """The `parameters` of `tree`, with None also in place of those that `requires_grad` freezes."""
    # A mask in the shape of an NNX module is callable too, but it is not a leaf.
    if callable(requires_grad) and jax.tree_util.all_leaves([requires_grad]):
        requires_grad = requires_grad(tree)

    def part(wanted: object, subtree: PyTree) -> PyTree:
        if not isinstance(wanted, bool | np.bool):
            raise TypeError(f"requires_grad must hold Python bools, got {wanted!r}")
        return subtree if wanted else jax.tree.map(lambda _: None, subtree)

    try:
        return jax.tree.map(part, requires_grad, parameters(tree))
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
