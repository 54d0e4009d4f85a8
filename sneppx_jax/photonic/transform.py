"""`offload`: put the matrix products of any JAX function on the chip."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from sneppx_jax.photonic.device import IDEAL, Device
from sneppx_jax.photonic.emulation import prepare
from sneppx_jax.photonic.interpreter import Site, evaluate
from sneppx_jax.photonic.origins import declared_roles
from sneppx_jax.photonic.scopes import module_scopes
from sneppx_jax.photonic.survey import Place, Product, Report


def _is_stateful(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _variables(nodes: Any) -> dict[Any, nnx.Variable]:
    return {path: x for path, x in nnx.iter_graph(nodes) if isinstance(x, nnx.Variable)}


def _as_pytree(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with the module of a bound method and the arguments of a partial among its leaves."""
    if isinstance(fn, functools.partial):
        return jax.tree_util.Partial(_apply, _as_pytree(fn.func), *fn.args, **fn.keywords)
    if inspect.ismethod(fn):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    return fn


def _apply(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _as_jax_arrays(tree: Any) -> Any:
    """A product of NumPy arrays would never reach JAX."""
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, tree, is_leaf=_is_stateful)


def _by_name(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments under the names of their parameters, where `fn` tells them."""
    try:
        return inspect.signature(fn).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


@dataclasses.dataclass(frozen=True, eq=False)
class Offloaded:
    """The function that `offload` returns."""

    fn: Callable[..., Any]
    device: Device
    where: Callable[[Product], bool] | None

    def __call__(self, *args: Any, key: Array | None = None, **kwargs: Any) -> Any:
        chip = prepare(self.device, key)
        fn, args, kwargs = _as_jax_arrays((_as_pytree(self.fn), args, kwargs))
        with module_scopes() if self.where else contextlib.nullcontext():
            jaxpr, rebuild = self._trace(fn, args, kwargs)
        roles = declared_roles({"function": fn, "arguments": _by_name(self.fn, args, kwargs)})
        return rebuild(evaluate(jaxpr, Site(Place(self.where), (), roles), chip))

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """Say where each product of a call would run, without running any."""
        with module_scopes():
            jaxpr, _ = self._trace(*_as_jax_arrays((_as_pytree(self.fn), args, kwargs)))
        found = list(Place(self.where).survey(*jaxpr.eqns))
        return Report(tuple(x for x in found if isinstance(x, Product)), tuple(x for x in found if isinstance(x, str)))

    @staticmethod
    def _trace(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Callable[[list[Any]], Any]]:
        """A jaxpr without arguments, so that these may be anything, and what turns its results into the call's.

        NNX objects cannot change inside a trace, so the function gets copies, whose changes are written back.
        """
        leaves, structure = jax.tree.flatten((fn, args, kwargs), is_leaf=_is_stateful)
        originals = {number: x for number, x in enumerate(leaves) if _is_stateful(x)}

        def run() -> tuple[Any, list[Any]]:
            copies = nnx.clone(originals)
            before = {path: x.get_raw_value() for path, x in _variables(copies).items()}
            inputs = [copies.get(number, x) for number, x in enumerate(leaves)]
            fn, args, kwargs = jax.tree.unflatten(structure, inputs)
            result = fn(*args, **kwargs)
            after = {path: x.get_raw_value() for path, x in _variables(copies).items() if path in before}
            changed.extend(path for path in after if after[path] is not before[path])
            return result, [after[path] for path in changed]

        def rebuild(values: list[Any]) -> Any:
            result, updates = jax.tree.unflatten(jax.tree.structure(shapes), values)
            variables = _variables(originals) if changed else {}
            for path, value in zip(changed, updates, strict=True):
                variables[path].set_raw_value(value)
            return result

        changed: list[Any] = []
        try:
            jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)()
        except flax.errors.TraceContextError:
            raise ValueError(
                "fn changes an NNX model that it closes over: pass the model as an argument, or call model.eval()"
            ) from None
        return jaxpr, rebuild


def offload(
    fn: Callable[..., Any], device: Device = IDEAL, *, where: Callable[[Product], bool] | None = None
) -> Offloaded:
    """`fn` with its matrix products and convolutions on the chip. The new function also takes `key=`, for the noise.

    Args:
        fn: Any function that JAX can trace, or an NNX module.
        device: The chip.
        where: Gets each `Product` and says whether it goes to the chip. By default all do.

    >>> import jax.numpy as jnp
    >>> square = offload(lambda x: x @ x)
    >>> square(jnp.array([17.0])).item(), square.report(jnp.ones((8, 8))).npu_macs
    (288.0, 512)
    """
    for name, value in (("fn", fn), ("where", bool if where is None else where)):
        if not callable(value):
            raise TypeError(f"{name} must be callable, got {value!r}")
    return Offloaded(fn, device, where)
