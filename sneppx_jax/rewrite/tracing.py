"""Trace one call of a user's function, whose arguments may be anything, NNX modules that it changes included."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import PathParts
from jax import Array
from jaxtyping import PyTree

from sneppx_jax.rewrite.programs import Program

Function = Callable[..., PyTree]


@dataclass(frozen=True)
class TracedCall:
    """A call as a program without arguments. The arrays that the call was given are among its constants."""

    program: Program
    function: PyTree  # With the module of a bound method, or the arguments of a partial, among its leaves.
    arguments: Mapping[str, PyTree]  # By the names of the function's parameters.
    structure: jax.tree_util.PyTreeDef  # Of the function's result, paired with the new values of `changed`.
    changed: Sequence[nnx.Variable]

    def finish(self, outputs: Sequence[Array]) -> PyTree:
        """The call's result, from the program's outputs. The variables that the call changes get their new values."""
        result, new_values = jax.tree.unflatten(self.structure, outputs)
        for variable, value in zip(self.changed, new_values, strict=True):
            variable.set_raw_value(value)
        return result


def trace_call(fn: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> TracedCall:
    """Trace `fn(*args, **kwargs)`. NNX objects cannot change inside a trace, so the function gets copies of them."""
    function, args, kwargs = _with_jax_arrays((_as_pytree(fn), args, kwargs))
    leaves, call_structure = jax.tree.flatten((function, args, kwargs), is_leaf=_is_stateful)
    originals = {number: leaf for number, leaf in enumerate(leaves) if _is_stateful(leaf)}
    changed_paths: list[PathParts] = []

    def call_on_copies() -> tuple[PyTree, list[Array]]:
        copies = nnx.clone(originals)
        before = _raw_values(copies)
        copied_leaves = [copies.get(number, leaf) for number, leaf in enumerate(leaves)]
        function, args, kwargs = jax.tree.unflatten(call_structure, copied_leaves)
        result = function(*args, **kwargs)
        after = _raw_values(copies)
        changed_paths.extend(path for path in after if path in before and after[path] is not before[path])
        return result, [after[path] for path in changed_paths]

    try:
        jaxpr, shapes = jax.make_jaxpr(call_on_copies, return_shape=True)()
    except flax.errors.TraceContextError:
        raise ValueError(
            "fn changes an NNX model that it closes over: pass the model as an argument, or call model.eval()"
        ) from None
    variables = _variables(originals) if changed_paths else {}
    return TracedCall(
        program=Program.of(jaxpr),
        function=function,
        arguments=_by_parameter_name(fn, args, kwargs),
        structure=jax.tree.structure(shapes),
        changed=[variables[path] for path in changed_paths],
    )


def _is_stateful(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _variables(nodes: PyTree) -> dict[PathParts, nnx.Variable]:
    return {path: node for path, node in nnx.iter_graph(nodes) if isinstance(node, nnx.Variable)}


def _raw_values(nodes: PyTree) -> dict[PathParts, Array]:
    return {path: variable.get_raw_value() for path, variable in _variables(nodes).items()}


def _as_pytree(fn: Function) -> Function:
    """`fn`, with the module of a bound method and the arguments of a partial among its leaves."""
    if isinstance(fn, functools.partial):
        return jax.tree_util.Partial(_apply, _as_pytree(fn.func), *fn.args, **fn.keywords)
    if inspect.ismethod(fn):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    return fn


def _apply(fn: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    return fn(*args, **kwargs)


def _with_jax_arrays(tree: PyTree) -> PyTree:
    """NumPy arrays as JAX arrays, since a product of two NumPy arrays would never reach the trace."""

    def convert(leaf: object) -> object:
        return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(convert, tree, is_leaf=_is_stateful)


def _by_parameter_name(fn: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
    try:
        return inspect.signature(fn).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # The function has no signature, or a wrong one.
        return {"args": args, **kwargs}
