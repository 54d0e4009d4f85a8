"""The base of our NNX modules. It changes how they are shown, and nothing of what they compute."""

import dataclasses
import inspect
import itertools
import math
import textwrap
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from flax.nnx import reprlib, summary
from jaxtyping import PyTree

from sneppx_jax._core.display import brief, shape_and_dtype, size_of
from sneppx_jax._core.trees import is_variable


class _ConstructorSignature:
    """Without it, `help` and editors show the `(*args, **kwargs)` of Flax's metaclass."""

    def __get__(self, instance: object, owner: Any) -> inspect.Signature | None:
        if instance is not None:  # An instance has the signature of its `__call__`.
            return None
        _self, *parameters = inspect.signature(owner.__init__).parameters.values()
        return inspect.Signature(parameters)


class Module(nnx.Module):
    """An `nnx.Module` that prints as an outline, with equal layers counted. `nnx.display` shows everything."""

    __signature__ = _ConstructorSignature()

    def _outline(self) -> dict[str, str]:
        """The lines that it prints, by name."""
        config = getattr(self, "config", None)
        return ({} if config is None else {"config": _changed_settings(config)}) | _members(self)

    def __nnx_repr__(self) -> Iterator[reprlib.Object | reprlib.Attr]:
        yield reprlib.Object(type(self), comment=f"  # {count_parameters(self):,} parameters, {size_of(self)}")
        for name, text in self._outline().items():
            yield reprlib.Attr(name, text, use_raw_value=True)


def count_parameters(module: nnx.Module, kind: type[nnx.Variable] = nnx.Param) -> int:
    """Quantised weights count as the matrix that they stand for."""
    values = [node.get_raw_value() for node in jax.tree.leaves(module, is_leaf=is_variable) if isinstance(node, kind)]
    return sum(math.prod(value.shape) for value in values if hasattr(value, "shape"))


def _changed_settings(config: Any) -> str:
    """A config with only the settings that differ from their defaults."""
    settings = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if value != default:
            text = _changed_settings(value) if dataclasses.is_dataclass(value) else brief(value)
            settings.append(f"{field.name}={text}")
    return f"{type(config).__name__}({', '.join(settings)})"


def _members(module: nnx.Module) -> dict[str, str]:
    """Its variables, its layers and whatever else holds arrays."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {name: _member(value) for name, value in public.items() if _is_layer(value) or _holds_arrays(value)}


def _member(value: Any) -> str:
    if is_variable(value):
        value = value.get_raw_value()
    if isinstance(value, nnx.List):
        runs = [(text, len(list(equal))) for text, equal in itertools.groupby(map(_member, value))]
        lines = [text if count == 1 else f"{count} x {text}" for text, count in runs]
        return lines[0] if len(lines) == 1 else f"[{_indented(lines)}]"
    if _is_layer(value):
        lines = [f"{name}={text}" for name, text in _members(value).items()]
        has_layers = any(map(_is_layer, vars(value).values()))
        return f"{type(value).__name__}({_indented(lines) if has_layers else ', '.join(lines)})"
    return shape_and_dtype(value) if hasattr(value, "dtype") else brief(value)


def _is_layer(value: object) -> bool:
    return isinstance(value, nnx.Module)


def _holds_arrays(value: object) -> bool:
    return is_variable(value) or any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(value))


def _indented(lines: list[str]) -> str:
    return "\n" + textwrap.indent(",\n".join(lines), "  ") + "\n"


def _as_lists_and_dicts(tree: PyTree) -> PyTree:
    """For a cell of `nnx.tabulate`'s table."""
    if type(tree) in (tuple, list):
        return [_as_lists_and_dicts(item) for item in tree]
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    return {jax.tree_util.keystr(path, simple=True): _as_lists_and_dicts(x) for path, x in children if x is not None}


# Flax 0.12's own function fails on a named tuple or a dataclass inside a tuple, as in a layer's `(y, state)`.
summary._maybe_pytree_to_dict = _as_lists_and_dicts  # type: ignore[assignment]
