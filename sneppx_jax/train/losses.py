"""What a loss function takes and may return, and the loss of a SNEPPX language model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from sneppx_jax import tensor
from sneppx_jax._core.numerics import widen
from sneppx_jax.model import Sneppx
from sneppx_kernels.runtime.dispatch import BackendName

_NUMBERS = jax.Array, np.ndarray, np.generic, int, float

EitherArray: TypeAlias = Any
"""A JAX or a NumPy array. Functions that are annotated for the one take the other too."""

Loss = Float[Array, ""] | tuple[PyTree, ...]
LossFn = Callable[[PyTree, PyTree, PRNGKeyArray], Loss]
"""`(model, batch, key) -> loss`, or a tuple that starts with the mean loss.

Next may come the whole number of tokens or examples that it is the mean of, then the `Seen` of a model with a memory.
A dict of scalar metrics may come last.
"""


class Batch(NamedTuple):
    """JAX or NumPy arrays."""

    inputs: Int[EitherArray, "batch time"]
    targets: Int[EitherArray, "batch time"]  # The token after each input.
    mask: Bool[EitherArray, "batch time"] | None = None  # False for padding.

    @property
    def num_targets(self) -> ArrayLike:
        return self.targets.size if self.mask is None else jnp.count_nonzero(self.mask)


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
    model: Sneppx, batch: Batch, key: PRNGKeyArray | None, *, backend: BackendName | None = None
) -> Loss:
    """A `LossFn`: cross entropy in nats plus the model's auxiliary loss, the number of tokens, and any `Seen`."""
    output, seen = model.observe(batch.inputs, mask=batch.mask, key=key, backend=backend)
    loss = tensor.cross_entropy(output.logits, batch.targets, batch.mask, backend=backend) + output.aux_loss
    if seen is None:
        return loss, batch.num_targets
    return loss, batch.num_targets, seen
