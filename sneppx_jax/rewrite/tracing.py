"""Trace one call of a user's function, whose arguments may be anything, NNX modules that it changes included."""

import functools
import inspect
import operator
import sys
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
from sneppx_jax.rewrite.trees import flatten_in_order

Function = Callable[..., PyTree]


@dataclass(frozen=True)
class TracedCall:
    """A call as a program without arguments. The arrays that the call was given are among its constants."""

    program: Program
    function: PyTree  # With the module of a bound method, or the arguments of a partial, among its leaves.
    arguments: Mapping[str, PyTree]  # By the names of the function's parameters.
    structure: jax.tree_util.PyTreeDef  # Of the function's result, paired with the new values of the NNX state.
    leaves: Sequence[object]  # Of the same, with `_OUTPUT` for each that the program computes.
    state: "_State"
    lost_change: str | None  # Something that the function changes, but `finish` does not.

    def result_arrays(self, outputs: Sequence[Array]) -> list[Array]:
        """Those of the program's outputs that are in the call's result, and not new values of its variables."""
        result, _ = self._unflatten(outputs, lambda leaf: None)
        return jax.tree.leaves(result)

    def finish(self, outputs: Sequence[Array]) -> PyTree:
        """The call's result, from the program's outputs. The variables that the call changes get their new values."""
        result, new_values = self._unflatten(outputs, lambda leaf: leaf)
        self.state.update(new_values)
        return result

    def _unflatten(self, outputs: Sequence[Array], of_other_leaf: Callable[[object], object]) -> PyTree:
        # A program gives a constant result as a Python number or a NumPy array.
        computed = (x if isinstance(x, Array) else jnp.asarray(x) for x in outputs)
        leaves = [next(computed) if leaf is _OUTPUT else of_other_leaf(leaf) for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


_OUTPUT = object()


class _State:
    """The NNX objects of a call. They cannot change inside a trace, so the function gets copies of them."""

    def __init__(self, objects: list[nnx.Pytree | nnx.Variable]) -> None:
        self.objects = objects
        self.graphdef, flat = nnx.flatten(objects)
        self.paths = flat.paths
        self.leaves = flat.leaves  # Variables, and arrays that are attributes.

    def copies(self) -> list[nnx.Pytree | nnx.Variable]:
        return nnx.unflatten(self.graphdef, [x.copy() if isinstance(x, nnx.Variable) else x for x in self.leaves])

    def values(self) -> dict[PathParts, PyTree]:
        raw = [x.get_raw_value() if isinstance(x, nnx.Variable) else x for x in self.leaves]
        return dict(zip(self.paths, raw, strict=True))

    def update(self, values: Mapping[int, PyTree]) -> None:
        """Set the leaves with these numbers."""
        for number, value in values.items():
            if isinstance(self.leaves[number], nnx.Variable):
                self.leaves[number].set_raw_value(value)
            else:
                nnx.update(self.objects, nnx.from_flat_state({self.paths[number]: value}))


def trace_call(
    fn: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], keep_numpy: bool = False
) -> TracedCall:
    """Trace `fn(*args, **kwargs)`. Unless `keep_numpy` is set, it gets JAX arrays in place of NumPy's."""
    given = _as_pytree(fn), args, kwargs
    function, args, kwargs = given if keep_numpy else _with_jax_arrays(given)
    leaves, call_structure = flatten_in_order((function, args, kwargs), _is_stateful)
    state = _State([leaf for leaf in leaves if _is_stateful(leaf)])
    outcome: dict = {}  # What the trace finds out, by the names of the fields of `TracedCall`.

    def call_on_copies() -> list[Array]:
        copies = state.copies()
        before = _State(copies).values()
        unused_copies = iter(copies)
        copied_leaves = [next(unused_copies) if _is_stateful(leaf) else leaf for leaf in leaves]
        function, args, kwargs = copied_call = jax.tree.unflatten(call_structure, copied_leaves)
        contents = flatten_in_order(copied_call, _may_change)
        result = function(*args, **kwargs)

        after = _State(copies)
        values = after.values()
        changed = {
            i: values[path] for i, path in enumerate(before) if values.get(path, before[path]) is not before[path]
        }
        originals = {id(copy): original for copy, original in zip(copies, state.objects, strict=True)}
        results, structure = flatten_in_order((result, changed), lambda x: id(x) in originals)
        kept = [_OUTPUT if isinstance(x, Array) else originals.get(id(x), x) for x in results]
        lost_change = None
        if after.graphdef != state.graphdef:
            lost_change = "it adds or changes an attribute of an NNX object, as `sow` and `eval` do"
        elif not _has_contents(copied_call, *contents):
            lost_change = "it changes a list or dict that it is given"
        outcome.update(structure=structure, leaves=kept, lost_change=lost_change)
        return [x for x in results if isinstance(x, Array)]

    try:
        jaxpr = jax.make_jaxpr(call_on_copies)()
    except flax.errors.TraceContextError:
        raise ValueError(
            "fn changes an NNX model that it closes over: pass the model as an argument, or call model.eval()"
        ) from None
    return TracedCall(Program.of(jaxpr), function, _by_parameter_name(fn, args, kwargs), state=state, **outcome)


def _is_stateful(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _may_change(node: object) -> bool:
    """An NNX object's changes are written back. An Equinox `State` is used up by a call, which returns the next."""
    equinox = sys.modules.get("equinox")
    return _is_stateful(node) or (equinox is not None and isinstance(node, equinox.nn.State))


def _has_contents(tree: PyTree, leaves: Sequence[object], structure: jax.tree_util.PyTreeDef) -> bool:
    found_leaves, found_structure = flatten_in_order(tree, _may_change)
    return found_structure == structure and all(map(operator.is_, found_leaves, leaves))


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
    leaves, structure = flatten_in_order(tree, _is_stateful)
    return jax.tree.unflatten(structure, [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in leaves])


def _by_parameter_name(fn: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
    try:
        return inspect.signature(fn).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # The function has no signature, or a wrong one.
        return {"args": args, **kwargs}
