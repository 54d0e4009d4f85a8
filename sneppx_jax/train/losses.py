"""What a loss function takes and may return, and the loss of a language model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from sneppx_jax import tensor
from sneppx_jax._core.numerics import widen
from sneppx_jax.data.batch import Batch
from sneppx_jax.lm.protocol import backend_option
from sneppx_jax.model import Sneppx
from sneppx_jax.zoo.base_decoder import BaseDecoder
from sneppx_kernels.runtime.dispatch import BackendName

_NUMBERS = jax.Array, np.ndarray, np.generic, int, float

Loss = Float[Array, ""] | tuple[PyTree, ...]
LossFn = Callable[[PyTree, PyTree, PRNGKeyArray], Loss]
"""`(model, batch, key) -> loss`, or a tuple that starts with the mean loss.

Next may come the whole number of tokens or examples that it is the mean of, then the `Seen` of a model with a memory.
A dict of scalar metrics may come last.
"""


class LossResult(NamedTuple):
    """Whatever a `LossFn` returned, by name."""

    mean: Float[Array, ""]
    count: ArrayLike | None  # type: ignore[assignment]
    seen: PyTree
    metrics: dict[str, Array]

    @classmethod
    def parse(cls, result: Loss) -> "LossResult":
        mean, *rest = result if isinstance(result, tuple) else (result,)
        metrics = rest.pop() if rest and isinstance(rest[-1], Mapping) else {}
        if len(rest) > 2:
            raise TypeError(
                f"a loss may return a count, what it has seen and a dict of metrics; got {len(result)} results"
            )
        count = _checked_count(rest[0]) if rest else None
        seen = rest[1] if len(rest) == 2 else None
        return cls(mean, count, seen, {name: _checked_metric(name, value) for name, value in metrics.items()})


def _checked_count(count: ArrayLike) -> ArrayLike:
    """A traced value cannot be checked, so its type must show that it is whole."""
    if isinstance(count, float) and count.is_integer():
        return int(count)
    is_number = isinstance(count, _NUMBERS)
    if not is_number or jnp.ndim(count) or not jnp.issubdtype(jnp.result_type(count), jnp.integer):
        given = jax.typeof(count).str_short() if is_number else f"a {type(count).__name__}"
        raise TypeError(
            f"a loss's second result counts the examples behind it, so it must be an integer; got {given}. "
            "Return metrics in a dict, as in (loss, {'accuracy': accuracy}), or convert a count with .astype(int)"
        )
    return count


def _checked_metric(name: str, value: ArrayLike) -> Array:
    if not isinstance(name, str) or not isinstance(value, _NUMBERS) or jnp.ndim(value):
        raise TypeError(f"a loss's metrics must map names to scalars, and {name!r} does not")
    return widen(jnp.asarray(value, float))


def language_model_loss(
    model: PyTree, batch: Batch, key: PRNGKeyArray | None, *, backend: BackendName | None = None
) -> Loss:
    """A `LossFn` for any model that maps tokens to logits: cross entropy in nats, and the number of targets.

    A SNEPPX model adds its auxiliary loss, and any `Seen`. The model gets the batch's segments as `Batch.keywords_for`
    describes.

    Args:
        model: It maps `[batch, time]` tokens to logits.
        batch: The inputs, the targets and their mask.
        key: The random key for dropout and routing noise, or None.
    """
    if not isinstance(model, Sneppx):
        return cross_entropy(model, batch, key, backend=backend)
    segments = batch.keywords_for(model.observe)
    output, seen = model.observe(batch.inputs, mask=batch.input_mask, key=key, backend=backend, **segments)
    loss = tensor.cross_entropy(output.logits, batch.targets, batch.mask, backend=backend) + output.aux_loss
    if seen is None:
        return loss, batch.num_targets
    return loss, batch.num_targets, seen


def cross_entropy(
    model: PyTree, batch: Batch, key: PRNGKeyArray | None = None, *, backend: BackendName | None = None
) -> Loss:
    """A language model's mean cross entropy in nats, and the number of targets. `key` is for a zoo model's dropout."""
    if isinstance(model, BaseDecoder):
        segments = batch.keywords_for(model.loss)
        loss = model.loss(batch.inputs, batch.targets, batch.mask, key=key, backend=backend, **segments)
        return loss, batch.num_targets
    if isinstance(model, Sneppx):
        logits = model(batch.inputs, mask=batch.input_mask, backend=backend, **batch.keywords_for(model.forward))
    else:
        logits = model(batch.inputs, **backend_option(backend), **batch.keywords_for(model))
    return tensor.cross_entropy(logits, batch.targets, batch.mask, backend=backend), batch.num_targets
