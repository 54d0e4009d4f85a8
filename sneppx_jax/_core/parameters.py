"""Which leaves of a model are parameters, by the conventions of its own library.

| Model | Parameters | What evolves |
|---|---|---|
| Flax NNX | Each `nnx.Param` | Every other variable or array |
| Flax Linen's variables | "params" | "batch_stats" and Flax's other collections |
| Equinox | Floating-point arrays | An `eqx.nn.State`, and the other arrays |
| Any other pytree | Floating-point arrays and Python floats | The other arrays |
"""

import enum
from collections.abc import Callable, Iterator, Mapping
from numbers import Number

import jax
import numpy as np
from jaxtyping import PyTree

from sneppx_jax._core.trees import Mask, differentiable, dotted, is_instance, is_variable

FLAX_COLLECTIONS = ("params", "batch_stats", "cache", "intermediates", "perturbations")

Name = str | int
"""An attribute's name, a key or an index, as NNX filters see it."""


class Role(enum.Enum):
    TRAINED = enum.auto()
    FROZEN = enum.auto()
    EVOLVING = enum.auto()  # A call of the model may update it.
    STATIC = enum.auto()  # Frozen, and not for JAX to trace.


class _Owner(enum.Enum):
    """What encloses a leaf, which decides what a bare array or number there means."""

    PYTREE = enum.auto()
    EQUINOX = enum.auto()
    STATE = enum.auto()


def is_equinox_module(node: object) -> bool:
    return is_instance(node, "equinox", "Module")


def is_equinox_state(node: object) -> bool:
    return is_instance(node, "equinox.nn", "State") or is_instance(node, "equinox.nn", "StateIndex")


def is_linen_variables(node: object) -> bool:
    """Whether it has the form that Linen's `init` gives: a dict of dicts, one of which is "params"."""
    return isinstance(node, Mapping) and "params" in node and all(isinstance(x, Mapping) for x in node.values())


def _is_param(path: tuple[Name, ...], variable: object) -> bool:
    return is_instance(variable, "flax.nnx", "Param")


def roles(
    model: PyTree, trains: Callable[[tuple[Name, ...], object], bool] = _is_param, *, own_collections: bool = False
) -> list[Role]:
    """The role of each leaf, in the order of `jax.tree.leaves`.

    Args:
        trains: Chooses among NNX variables.
        own_collections: Take every dict beside Linen's "params" for a collection, whatever its name.
    """

    def is_collection(node: PyTree, name: Name) -> bool:
        if name == "params" or not isinstance(node, Mapping):
            return False
        if name in FLAX_COLLECTIONS:
            return name == "batch_stats" or "params" in node
        return own_collections and is_linen_variables(node)

    def visit(node: PyTree, path: tuple[Name, ...], owner: _Owner) -> Iterator[Role]:
        if is_variable(node):
            yield from _variable_roles(node, trains(path, node))
        elif jax.tree_util.all_leaves([node]):
            yield _leaf_role(node, owner)
        else:
            owner = _owner_within(node, owner)
            for (entry,), child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
                name = _name(entry)
                yield from visit(child, (*path, name), _Owner.STATE if is_collection(node, name) else owner)

    return list(visit(model, (), _Owner.PYTREE))


def parameters(tree: PyTree) -> PyTree:
    """`tree` with None in place of every leaf that gradients do not train."""
    check_untied(tree)
    leaves, structure = jax.tree.flatten(tree)
    kept = [leaf if role is Role.TRAINED else None for leaf, role in zip(leaves, roles(tree), strict=True)]
    return jax.tree.unflatten(structure, kept)


def check_untied(tree: PyTree) -> None:
    """A pytree has no shared nodes, so each place of a tied parameter would get a gradient of its own."""
    places: dict[int, jax.tree_util.KeyPath] = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_variable):
        if not _is_param((), node):
            continue
        if id(node) in places:
            raise ValueError(
                f"{dotted(places[id(node)])} and {dotted(path)} are one nnx.Param, which would come untied here; "
                "train with sx.train.train_step or nnx.Optimizer, or keep the parameter in one place"
            )
        places[id(node)] = path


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


def _name(entry: object) -> Name:
    name = jax.tree_util.keystr((entry,), simple=True)
    return int(name) if name.isdecimal() else name


def _owner_within(node: PyTree, owner: _Owner) -> _Owner:
    if is_instance(node, "flax.nnx", "Pytree") or is_equinox_state(node):
        return _Owner.STATE
    if owner is _Owner.PYTREE and is_equinox_module(node):
        return _Owner.EQUINOX
    return owner


def _variable_roles(variable: PyTree, trains: bool) -> Iterator[Role]:
    for leaf in jax.tree.leaves(variable):
        if trains and differentiable(leaf):
            yield Role.TRAINED
        elif _is_param((), variable):
            yield Role.FROZEN
        else:
            yield _leaf_role(leaf, _Owner.STATE)


def _leaf_role(leaf: object, owner: _Owner) -> Role:
    is_array = hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not callable(leaf)
    if not is_array and (owner is _Owner.EQUINOX or not isinstance(leaf, Number)):
        return Role.STATIC
    if owner is _Owner.STATE:
        return Role.EVOLVING
    if differentiable(leaf):
        return Role.TRAINED
    return Role.EVOLVING if is_array else Role.FROZEN
