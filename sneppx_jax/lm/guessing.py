"""Guess the next tokens, for speculative decoding. A wrong guess costs time, and changes no result."""

from typing import Protocol

import numpy as np

from sneppx_jax.lm.decoding import Policy
from sneppx_jax.lm.protocol import context_of
from sneppx_jax.lm.sequences import Ids, Sequences

GUESSES = 5
"""In one pass. With the latest token they fill a register tile of the CPU's integer products."""

MIN_MATCH, FIRST_MATCH, MAX_MATCH = 2, 5, 8
"""How many of the latest tokens must have occurred before, for a guess from the text."""

PAYING_GUESSES = 2
"""A pass costs about as much as two plain steps, so it pays if this many guesses are right."""

MAX_PAUSE = 256
"""The most steps for which a draft model that keeps failing is left out."""


class Guesser(Protocol):
    def guess(self, text: Ids, step: int) -> Ids | None:
        """`GUESSES` tokens that may follow the text, of which the last `step` are new, or None if it has no idea."""

    def record(self, paid: bool) -> None:
        """Learn whether enough of the latest guesses were right to pay for their pass."""


class PromptLookup:
    """Guesses that the text goes on as it did after the longest earlier occurrence of its latest tokens.

    It starts wary, so a text that repeats nothing never compiles the pass that checks guesses. Success makes it trust
    shorter matches, and failure longer ones.
    """

    def __init__(self) -> None:
        self._needed = FIRST_MATCH

    def guess(self, text: Ids, step: int) -> Ids | None:
        ends = np.arange(1, len(text))  # Where each earlier occurrence ends.
        length = 0
        while length < min(2 * MAX_MATCH, len(text)):
            reaching = ends[ends > length]
            longer = reaching[text[reaching - 1 - length] == text[-1 - length]]
            if not len(longer):
                break
            ends = longer
            length += 1
        if length < self._needed:
            return None
        return np.resize(text[ends[-1] :], GUESSES)  # A short period repeats.

    def record(self, paid: bool) -> None:
        if paid:
            self._needed = max(self._needed // 2, MIN_MATCH)
        else:
            self._needed = min(self._needed + 1, MAX_MATCH)


class DraftModel:
    """Lets a smaller model write the guesses. It samples with the same random numbers, so it tends to the same tokens.

    After guesses that did not pay it pauses, for twice as long each time.
    """

    def __init__(self, sequences: Sequences, policy: Policy) -> None:
        self._sequences = sequences
        self._policy = policy
        self._step = 0
        self._pause = 0

    def guess(self, text: Ids, step: int) -> Ids | None:
        if step < self._step + self._pause or len(text) + GUESSES > context_of(self._sequences.model):
            return None
        self._step = step
        self._sequences.read([text], GUESSES)
        self._sequences.skip_steps(step)
        guesses = self._sequences.decode(self._policy, GUESSES)[:, 0]
        return np.maximum(guesses, 0)  # After a stop token, any will do.

    def record(self, paid: bool) -> None:
        if paid:
            self._pause //= 4
        else:
            self._pause = min(max(2 * self._pause, 1), MAX_PAUSE)
