"""Split any model into what trains, what is frozen and what evolves, by the conventions of its own library.

| Model | Trains | Evolves |
|---|---|---|
| Flax NNX | Each `nnx.Param`; if there are any `nnx.LoRAParam`s, only those | Every other variable or array |
| Flax Linen's variables | "params" | "batch_stats" and Flax's other collections |
| Equinox | Floating-point arrays | An `eqx.nn.State`, and the other arrays |
| Any other pytree | Floating-point arrays and Python floats | The other arrays |

>>> from sneppx_jax._trees import by_name
>>> norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
>>> list(by_name(split(norm).trained)), list(by_name(split(norm).evolving))
(['bias', 'scale'], ['mean', 'var'])
"""

import enum
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.filterlib import Filter, to_predicate
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from sneppx_jax._trees import differentiable
from sneppx_jax.train import ties

LINEN_STATE = ("batch_stats", "cache", "intermediates", "perturbations")


class Parts(NamedTuple):
    """Each has the structure of the model, with None in place of the others' leaves."""

    trained: PyTree
    frozen: PyTree  # Parameters that do not train, and leaves that are not arrays, such as an activation function.
    evolving: PyTree  # What a call of the model may update: running statistics, random streams, counters.

    def model(self) -> PyTree:
        """A new copy of the whole model, which a loss is free to update in place."""

        def present(*leaves: object) -> object:
            return next((leaf for leaf in leaves if leaf is not None), None)

        return ties.restore(jax.tree.map(present, *self, is_leaf=lambda leaf: leaf is None))

    def evolving_of(self, model: PyTree) -> PyTree:
        """The evolving part as `model` has it after a call. What the call added, such as a sown value, is dropped."""
        after = dict(jax.tree.leaves_with_path(model))

        def latest(path: KeyPath, before: Array) -> Array:
            value = after.get(path, before)
            if value is before or not differentiable(before):
                return value
            return jnp.asarray(value, jnp.result_type(before))  # Mixed precision must not narrow it.

        return jax.tree.map_with_path(latest, self.evolving)


class _Role(enum.Enum):
    TRAINED = enum.auto()
    FROZEN = enum.auto()
    EVOLVING = enum.auto()
    STATIC = enum.auto()  # Frozen, and not for JAX to trace.


class _Owner(enum.Enum):
    """What encloses a leaf, which decides what a bare array or number there means."""

    PYTREE = enum.auto()
    EQUINOX = enum.auto()
    STATE = enum.auto()


def split(model: PyTree, wrt: Filter = None) -> Parts:
    """`wrt` is an NNX filter of the variables that train, in place of the default."""
    leaves, structure = jax.tree.flatten(model)
    roles = _roles(model, wrt)
    repeated = ties.repeated(model)

    def part(*wanted: _Role) -> PyTree:
        kept = [role in wanted and not repeat for role, repeat in zip(roles, repeated, strict=True)]
        return jax.tree.unflatten(structure, [leaf if keep else None for leaf, keep in zip(leaves, kept, strict=True)])

    return Parts(part(_Role.TRAINED), part(_Role.FROZEN, _Role.STATIC), part(_Role.EVOLVING))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: object


def as_arrays(model: PyTree) -> PyTree:
    """The model with only arrays as leaves, so that it passes through `jit` and into a checkpoint.

    Functions and Equinox's Python values move into the pytree's structure, until `from_arrays` puts them back.
    """
    leaves, structure = jax.tree.flatten(model)

    def convert(leaf: Array, role: _Role) -> Array | _Static:
        if role is _Role.STATIC:
            return _Static(leaf)
        return jnp.asarray(leaf, jnp.result_type(leaf))  # A weak type would change after the first step.

    return jax.tree.unflatten(structure, map(convert, leaves, _roles(model, None)))


def from_arrays(model: PyTree) -> PyTree:
    """The inverse of `as_arrays`."""

    def is_static(node: object) -> bool:
        return isinstance(node, _Static)

    return jax.tree.map(lambda leaf: leaf.value if is_static(leaf) else leaf, model, is_leaf=is_static)


def adopt_traced_arrays(model: PyTree) -> None:
    """NNX takes a bare array attribute for data, but a traced one for static, which would leak out of `jit`."""
    for root in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module)):
        if isinstance(root, nnx.Module):
            for _, module in nnx.iter_modules(root):
                for name, value in list(vars(module).items()):
                    if isinstance(value, jax.core.Tracer):
                        setattr(module, name, nnx.data(value))


def is_equinox_module(node: object) -> bool:
    """Equinox is no dependency. If a model uses it, it has been imported."""
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(node, equinox.Module)


def has_equinox_state(model: PyTree) -> bool:
    return any(map(_is_equinox_state, jax.tree.leaves(model, is_leaf=_is_equinox_state)))


def _is_equinox_state(node: object) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(node, equinox.nn.State | equinox.nn.StateIndex)


def _roles(model: PyTree, wrt: Filter) -> list[_Role]:
    """The role of each leaf, in the order of `jax.tree.leaves`."""
    if wrt is None:
        nodes = jax.tree.leaves(model, is_leaf=ties.is_variable)
        wrt = nnx.LoRAParam if any(isinstance(node, nnx.LoRAParam) for node in nodes) else nnx.Param
    trains = to_predicate(wrt)

    def visit(node: PyTree, path: tuple[str | int, ...], owner: _Owner) -> Iterator[_Role]:
        if isinstance(node, nnx.Variable):
            yield from _variable_roles(node, trains(path, node))
        elif jax.tree_util.all_leaves([node]):
            yield _leaf_role(node, owner)
        else:
            for (entry,), child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
                name = _name(entry)
                yield from visit(child, (*path, name), _owner_of_child(node, name, owner))

    return list(visit(model, (), _Owner.PYTREE))


def _name(entry: object) -> str | int:
    """An attribute's name, a key or an index, as NNX filters see it."""
    name = jax.tree_util.keystr((entry,), simple=True)
    return int(name) if name.isdecimal() else name


def _owner_of_child(node: PyTree, name: str | int, owner: _Owner) -> _Owner:
    is_linen_state = isinstance(node, Mapping) and name in LINEN_STATE and "params" in node
    if isinstance(node, nnx.Pytree) or is_linen_state or _is_equinox_state(node):
        return _Owner.STATE
    if owner is _Owner.PYTREE and is_equinox_module(node):
        return _Owner.EQUINOX
    return owner


def _variable_roles(variable: nnx.Variable, trains: bool) -> Iterator[_Role]:
    for leaf in jax.tree.leaves(variable):
        if trains and differentiable(leaf):
            yield _Role.TRAINED
        elif isinstance(variable, nnx.Param):
            yield _Role.FROZEN
        else:
            yield _leaf_role(leaf, _Owner.STATE)


def _leaf_role(leaf: object, owner: _Owner) -> _Role:
    is_array = hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not callable(leaf)
    if not is_array and (owner is _Owner.EQUINOX or not isinstance(leaf, Number)):
        return _Role.STATIC
    if owner is _Owner.STATE:
        return _Role.EVOLVING
    if differentiable(leaf):
        return _Role.TRAINED
    return _Role.EVOLVING if is_array else _Role.FROZEN
