"""A Linen model is only its variables. Its modules appear inside the loss, so they are intercepted there."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping

import jax
from flax import linen
from jaxtyping import Array, PyTree

from sneppx_jax._core.parameters import FLAX_COLLECTIONS, is_linen_variables
from sneppx_jax._core.trees import differentiable, is_variable

Method = Callable[..., PyTree]
Context = linen.module.InterceptorContext


@contextlib.contextmanager
def checked(model: PyTree) -> Iterator[None]:
    """Refuse a loss that drops the model's new batch statistics, and a dict that only looks like Linen's."""
    statistics = _batch_stats(model)
    own_collections = _own_collections(model)
    if not (statistics or own_collections):
        yield
        return
    updates: list[bool] = []  # For each call of a module, whether it updated statistics.

    def watch(method: Method, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], context: Context) -> PyTree:
        if context.method_name == "setup" or context.module.scope is None or context.module.is_initializing():
            return method(*args, **kwargs)
        before = _batch_stats(context.module.variables)
        result = method(*args, **kwargs)
        updates.append(not _are_same(before, _batch_stats(context.module.variables)))
        return result

    with linen.intercept_methods(watch):
        yield
    if statistics and any(updates) and _are_same(statistics, _batch_stats(model)):
        raise ValueError(
            "loss_fn computes new batch_stats and drops them, so they would never leave their first values; "
            "after `y, updates = net.apply(variables, ...)`, store them with `variables.update(updates)`"
        )
    if own_collections and not updates:
        raise ValueError(
            f"beside 'params', {own_collections[0]!r} is a Linen collection and would not train, but loss_fn calls no "
            "Linen module; give 'params' another name or, if the model is Linen's, call its apply without jax.jit"
        )


def evaluation_mode(model: PyTree) -> contextlib.AbstractContextManager[None]:
    """Switch off dropout and, if the model keeps running statistics, make batch norm use them."""
    names = ["deterministic", "use_running_average"] if _batch_stats(model) else ["deterministic"]
    return linen.intercept_methods(functools.partial(_switch_on, names))


def _switch_on(
    names: list[str], method: Method, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], context: Context
) -> PyTree:
    """A layer takes its mode from a field or from an argument, and refuses to get both."""
    layer = context.module
    names = [name for name in names if hasattr(layer, name)]
    if context.method_name != "__call__" or not names:
        return method(*args, **kwargs)
    call = inspect.signature(context.orig_method).bind(*args, **kwargs)
    for name in names:
        if getattr(layer, name) is not None:
            object.__setattr__(layer, name, True)  # A bound layer is a copy that lasts for one `apply`.
        elif name in call.signature.parameters:
            call.arguments[name] = True
    return method(*call.args, **call.kwargs)


def _batch_stats(tree: PyTree) -> list[Array]:
    key = jax.tree_util.DictKey("batch_stats")
    return [leaf for path, leaf in jax.tree.leaves_with_path(tree) if key in path]


def _are_same(old: list[Array], new: list[Array]) -> bool:
    return all(map(operator.is_, old, new))


def _own_collections(model: PyTree) -> list[str]:
    """The names that are not Flax's own, of collections that would train in any other dict."""

    def has_bare_floats(collection: Mapping[str, PyTree]) -> bool:
        leaves = jax.tree.leaves(collection, is_leaf=is_variable)
        return any(differentiable(leaf) for leaf in leaves if not is_variable(leaf))

    found = filter(is_linen_variables, jax.tree.leaves(model, is_leaf=is_linen_variables))
    collections = [item for variables in found for item in variables.items()]
    return [name for name, collection in collections if name not in FLAX_COLLECTIONS and has_bare_floats(collection)]
