"""Keep a KV cache from one call of generation to the next."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from sneppx_jax.lm.protocol import LanguageModel
from sneppx_jax.lm.sequences import Sequences
from sneppx_kernels.runtime.dispatch import BackendName


class _Kept(NamedTuple):
    sequences: Sequences
    weights: list[Array]
    settings: tuple[object, ...]  # All else that the cache depends on.


class PromptCache:
    """Pass it to `generate` as `prompt_cache`, and a prompt is read only from where it differs from the last text.

    It serves one prompt at a time. With another model, or after the weights have changed, it starts again.

    Attributes:
        reused: How many tokens of the latest prompt did not have to be read.
    """

    def __init__(self) -> None:
        self.reused = 0
        self._kept: dict[str, _Kept] = {}

    def __repr__(self) -> str:
        return f"PromptCache(reused={self.reused})"

    @contextlib.contextmanager
    def lend(
        self, role: str, model: LanguageModel, dtype: np.dtype | None, backend: BackendName | None
    ) -> Iterator[Sequences]:
        """The sequence that this very model left in this role, or else a new one. Meanwhile no other call gets it.

        Args:
            role: What the model does in this call, so that a draft model has a sequence of its own.
            model: The model that will extend the sequence.
            dtype: The type of its KV cache.
        """
        weights, structure = jax.tree.flatten(model)
        settings = structure, str(dtype), backend
        kept = self._kept.pop(role, None)
        if kept is not None and kept.settings == settings and all(map(operator.is_, kept.weights, weights)):
            sequences = kept.sequences
            sequences.model = model
        else:
            sequences = Sequences(model, dtype, backend)
        del kept  # A cache that is of no use is freed before the next one is made.
        try:
            yield sequences
        finally:
            self._kept[role] = _Kept(sequences, weights, settings)
