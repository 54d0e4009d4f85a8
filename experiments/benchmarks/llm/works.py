"""What is timed.

Every prompt counts upwards, so that a contender must give the same tokens whatever its rounding.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sneppx_jax import zoo

Tokens = list[int]
Steps = Iterator[Tokens]
"""Greedy decoding, which waits between steps. Each step gives one token for each sequence."""

LEAD_IN = 8
"""Steps before the clock starts. They leave the prompt's time out, and bring the weights into the caches."""

MAX_ROUNDS = 12
"""The most rounds that one filled cache has room for."""


class Work(NamedTuple):
    """`steps` of decoding after a prompt of `prompt` tokens. With no steps it is prefill, up to the first new token."""

    name: str
    prompt: int
    steps: int = 0
    sequences: int = 1
    keeps_cache: bool = False  # Each round goes on from the one before, and does not read the prompt again.

    @property
    def timed_tokens(self) -> int:
        return self.sequences * (self.steps or self.prompt)

    @property
    def new_tokens(self) -> int:
        """The most that one sequence gets."""
        if not self.steps:
            return 1
        return (LEAD_IN + self.steps) * (MAX_ROUNDS if self.keeps_cache else 1)


WORKS = {
    work.name: work
    for work in (
        Work("prefill-512", prompt=512),
        Work("prefill-2048", prompt=2048),
        Work("decode", prompt=32, steps=64),
        Work("decode-4096", prompt=4096, steps=24, keeps_cache=True),
        Work("decode-16", prompt=32, steps=24, sequences=16),
    )
}

Timer = Callable[[], float]
"""Runs one round, and gives its seconds."""


@functools.cache
def _counting(model: str, first: int) -> Tokens:
    return zoo.Tokenizer(model).encode(", ".join(map(str, range(first, first + 1200))))


def timer(model: str, work: Work, decode: Callable[[list[Tokens], int], Steps]) -> Timer:
    """A timer that checks every token. `decode(prompts, count)` starts new sequences."""
    texts = [_counting(model, first=1 + row) for row in range(work.sequences)]
    prompts = [text[: work.prompt] for text in texts]

    def checked_steps() -> Iterator[None]:
        for position, tokens in enumerate(decode(prompts, work.new_tokens), work.prompt):
            expected = [text[position] for text in texts]
            if tokens != expected:
                raise AssertionError(f"{work.name}: token {position} is {tokens}, and counting gives {expected}")
            yield

    def seconds_for(steps: Iterator[None], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            next(steps)
        return time.perf_counter() - start

    kept = checked_steps()

    def one_round() -> float:
        steps = kept if work.keeps_cache else checked_steps()
        if not work.steps:
            return seconds_for(steps, 1)
        seconds_for(steps, LEAD_IN)
        return seconds_for(steps, work.steps)

    return one_round


def warmed(timer: Timer) -> Timer:
    """For an engine that compiles code for each new shape."""
    timer()
    return timer
