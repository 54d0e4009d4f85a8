"""The attacks of `evaluate`, and which examples get how much of each."""

import math
from collections.abc import Callable

import jax
import numpy as np

from sneppx_jax.arc._apgd import Loss, schedule
from sneppx_jax.arc._notices import MaskingCheck
from sneppx_jax.arc._search import Rows, Search
from sneppx_jax.arc.attacks import class_margins

TARGETS = 9
"""The targeted attack tries this many wrong classes: those with the highest clean logits."""

SHORT_STEPS = 0.2
SHORT_QUERIES = 0.05
"""The lengths of the short runs that every standing example gets, as shares of the full ones."""

GROUPS = 8
"""Full runs take the standing examples in about this many groups."""


class Attacks:
    """Each method attacks the examples of a search that still stand."""

    def __init__(self, search: Search, *, steps: int, queries: int, exhaustive: bool) -> None:
        self._search = search
        self._steps = steps
        self._queries = queries
        self._exhaustive = exhaustive
        margins = np.asarray(jax.jit(class_margins)(search.clean_logits, search.problem.labels))
        self._targets_by_rank = np.argsort(-margins, axis=1)[:, :TARGETS].T.astype(np.int32)

    def untargeted(self, loss: Loss) -> None:
        unused_targets = self._targets_by_rank[0]
        self._search.run_apgd(self._search.standing(), loss, schedule(self._steps, self._steps), unused_targets)

    def targeted(self) -> None:
        def attack(rows: Rows, steps: int = self._steps) -> None:
            for targets in self._targets_by_rank:
                self._search.run_apgd(rows, Loss.TARGETED_DLR, schedule(steps, self._steps), targets)

        attack(self._search.standing(), math.ceil(SHORT_STEPS * self._steps))
        self._while_examples_fall(attack)

    def square(self) -> None:
        masking = MaskingCheck(self._search)

        def attack(rows: Rows, queries: int = self._queries) -> None:
            self._search.run_square(rows, queries, self._queries)

        attack(self._search.standing(), math.ceil(SHORT_QUERIES * self._queries))
        self._while_examples_fall(attack, masking)

    def _while_examples_fall(self, attack: Callable[[Rows], None], masking: MaskingCheck | None = None) -> None:
        """Attack groups of whole batches, nearest to falling first, until a group holds and nothing looks masked."""
        search = self._search
        rows = search.standing()
        group_size = search.batch_size * max(1, round(len(rows) / GROUPS / search.batch_size))
        for start in range(0, len(rows), group_size):
            right_before = search.score.accuracy.sum()
            attack(rows[start : start + group_size])
            fell = right_before - search.score.accuracy.sum()  # A fraction, for a randomised model.
            looks_masked = masking is not None and masking.signs()
            if fell < 0.5 and not looks_masked and not self._exhaustive:
                return
