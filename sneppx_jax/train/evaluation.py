"""Score a model in evaluation mode: dropout is off, and batch norm uses its running statistics."""

import inspect
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jaxtyping import Array, Float, PyTree

from sneppx_jax.train import parts
from sneppx_jax.train.losses import LossResult
from sneppx_jax.train.recipe import Recipe

_LOSS_SWITCHES = {"train": False, "training": False, "deterministic": True}
_LINEN_SWITCHES = {"deterministic": True, "use_running_average": True}


def in_evaluation_mode(model: PyTree) -> PyTree:
    """A copy in which every NNX and Equinox module is switched."""

    def is_module(node: PyTree) -> bool:
        return isinstance(node, nnx.Module) or parts.is_equinox_module(node)

    def switch(node: PyTree) -> PyTree:
        if parts.is_equinox_module(node):
            return sys.modules["equinox"].nn.inference_mode(node)
        if isinstance(node, nnx.Module):
            node.eval()
        return node

    return jax.tree.map(switch, parts.split(model).model(), is_leaf=is_module)


def score(recipe: Recipe, model: PyTree, batch: PyTree) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The mean score on a batch, and its weight: the count that comes with it, or else the batch's rows."""
    model = in_evaluation_mode(model)
    if recipe.score is not None:
        result = LossResult.parse(recipe.score(model, batch))
    else:
        parameters = inspect.signature(recipe.loss_fn).parameters
        switches = {name: value for name, value in _LOSS_SWITCHES.items() if name in parameters}
        with linen.intercept_methods(_switch_linen_layer):
            result = LossResult.parse(recipe.loss_fn(model, batch, jax.random.key(0), **switches))
    weight = _rows(batch) if result.count is None else result.count
    return jnp.asarray(result.mean, float), jnp.asarray(weight, float)


def _switch_linen_layer(
    method: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
    context: linen.module.InterceptorContext,
) -> PyTree:
    """A Linen layer takes its mode from a field or from an argument, and refuses to get both."""
    layer = context.module
    switches = {name: value for name, value in _LINEN_SWITCHES.items() if hasattr(layer, name)}
    if context.method_name != "__call__" or not switches:
        return method(*args, **kwargs)
    call = inspect.signature(context.orig_method).bind(*args, **kwargs)
    for name, value in switches.items():
        if getattr(layer, name) is not None:
            object.__setattr__(layer, name, value)  # A bound layer is a copy that lasts for one `apply`.
        elif name in call.signature.parameters:
            call.arguments[name] = value
    return method(*call.args, **call.kwargs)


def _rows(batch: PyTree) -> int:
    """The length that all the batch's arrays share, so that a short last batch counts for less; or else 1."""
    lengths = {jnp.shape(x)[0] for x in jax.tree.leaves(batch) if jnp.ndim(x)}
    return lengths.pop() if len(lengths) == 1 else 1
