"""What a language model takes in one step."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Bool, Int

EitherArray: TypeAlias = Any
"""A JAX or a NumPy array. Functions that are annotated for the one take the other too."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """JAX or NumPy arrays, as a pytree. Unless it has segments, it unpacks as `inputs, targets, mask`.

    Attributes:
        inputs: Token ids.
        targets: The token after each input.
        mask: True for the targets that count; False for padding and prompts.
        segment_ids: In a row, each run of equal ids is a document, which must not see the others.
        positions: Each input's place in its segment, from 0.
    """

    inputs: Int[EitherArray, "batch time"]
    targets: Int[EitherArray, "batch time"]
    mask: Bool[EitherArray, "batch time"] | None = None
    segment_ids: Int[EitherArray, "batch time"] | None = None
    positions: Int[EitherArray, "batch time"] | None = None

    def __getitem__(self, index: int | slice) -> EitherArray:
        """Code that expects three arrays fails on a batch with segments, and so cannot overlook them."""
        segments = () if self.segment_ids is None else (self.segment_ids, self.positions)
        return (self.inputs, self.targets, self.mask, *segments)[index]

    def _replace(self, **changes: EitherArray) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def num_targets(self) -> ArrayLike:
        """How many count."""
        return self.targets.size if self.mask is None else jnp.count_nonzero(self.mask)

    @property
    def input_mask(self) -> Bool[EitherArray, "batch time"] | None:
        """False for the padding after a row's last target. A prompt is no target, but the model must read it."""
        if self.mask is None:
            return None
        places = jnp.arange(self.mask.shape[-1])[None]
        last_target = jnp.where(self.mask, places, -1).max(-1, keepdims=True, initial=-1)
        return places <= last_target

    def keywords_for(self, model: Callable[..., object]) -> dict[str, EitherArray]:
        """The `segment_ids` and `positions` to call a model with, where the batch has them.

        A model that takes no `positions` gets none: with rope or a recurrence, only distances matter.

        Args:
            model: The model, whose signature says what it takes.

        Raises:
            TypeError: The batch has segments, and the model takes no `segment_ids`.
        """
        given = {"segment_ids": self.segment_ids, "positions": self.positions}
        given = {name: array for name, array in given.items() if array is not None}
        if not given:
            return {}
        parameters = inspect.signature(model).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return given
        if "segment_ids" in given and "segment_ids" not in parameters:
            raise TypeError(
                f"{type(model).__name__} takes no segment_ids, so the documents that share a row would see each "
                "other; give its __call__ that keyword, or load the data with segments=False"
            )
        return {name: array for name, array in given.items() if name in parameters}
