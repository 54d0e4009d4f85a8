"""Signs that an evaluation's figure should not be taken at face value. Most follow Athalye et al. (2018)."""

from collections.abc import Iterator

import numpy as np

from sneppx_jax.arc._scores import SURE_DEVIATIONS
from sneppx_jax.arc._search import Search

MASKED_SHARE = 0.1
"""Gradients look masked once they fail on this share of the examples."""

BROKEN_SHARE = 0.02
"""They also do once the later attacks break more than this share of the examples that they left, and more than one."""

CLEAR_GAIN = 0.05
"""A later attack has beaten the gradients where it raises the margin by this share of the clean margin."""


class MaskingCheck:
    """Made after APGD, to compare what it reached with what later attacks reach."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._rows = search.standing()
        self._margin = search.score.margin[self._rows]
        self._accuracy = search.score.accuracy[self._rows]
        self._without_gradient = np.sum(~search.had_gradient[self._rows])

    def signs(self) -> list[str]:
        """What shows so far that the gradients are masked."""
        search = self._search
        rows = self._rows
        broken = np.sum(search.fallen[rows] & (self._accuracy > 0.5))
        noise = SURE_DEVIATIONS * search.score.spread[rows] * np.sqrt(2 / search.draws)
        clear_gain = CLEAR_GAIN * np.abs(search.clean_margin[rows]) + noise
        beaten = np.sum(search.score.margin[rows] - self._margin > clear_gain)

        signs = []
        if self._without_gradient > MASKED_SHARE * len(rows):
            signs.append(f"{self._without_gradient} had no gradient")
        if broken > max(1, BROKEN_SHARE * len(rows)):
            signs.append(f"{broken} fell to attacks that ignore the true gradient")
        elif beaten > MASKED_SHARE * len(rows):
            signs.append(f"{beaten} came nearer to falling under attacks that ignore the true gradient")
        return signs

    def notices(self) -> Iterator[str]:
        if signs := self.signs():
            yield (
                f"Gradients look masked: of the {len(self._rows)} examples that APGD left, {' and '.join(signs)}. "
                "The true robust accuracy may be lower still. Give each step that has no useful gradient a "
                "straight-through one, and evaluate again."
            )


def classifier_notices(search: Search) -> Iterator[str]:
    """Ways in which the function is not what the attacks take it for."""
    logits = search.clean_logits
    if (logits >= 0).all() and np.allclose(logits.sum(1), 1, atol=0.01):
        yield "logits_fn seems to return probabilities, which weaken the attacks. Leave out the softmax."
    if with_nan := search.score.has_nan.sum():
        yield f"logits_fn returned NaN for {with_nan} examples, clean or attacked. They count as wrong."
    if search.draws == 1 and _depends_on_batch(search):
        yield (
            "An example's logits depend on the rest of its batch or on its place there, so the figure is unreliable. "
            "Use stored batch statistics. If the model draws noise, let it take a key and pass draws=20."
        )


def _depends_on_batch(search: Search) -> bool:
    """Whether the first batch's later half gives other logits when it fills a batch alone."""
    rows = np.arange(search.batch_size // 2, search.batch_size)
    x, labels, _, _ = search.problem
    _, alone = search.judge(x[rows], labels[rows], np.random.default_rng(0))
    together = search.clean_logits[rows]
    tolerance = 0.01 * np.ptp(together, axis=1, keepdims=True)
    return bool((np.abs(alone - together) > tolerance).any())
