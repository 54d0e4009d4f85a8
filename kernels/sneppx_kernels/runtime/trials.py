"""What tuning found out about each backend on each call, and what follows for any other call."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from sneppx_kernels.runtime.operands import Abstract, Static

Outcome = Literal["passed", "varies", "excluded", "wrong", "crashed", "hung"]
"""One that *varies* is right, but not bit for bit the same each time. A training run *excludes* those."""

FAILURES = ("wrong", "crashed", "hung")

MARGIN = 0.95
"""A backend wins if it takes less than this share of XLA's time. Anything closer is noise."""


class Case(NamedTuple):
    """A call, without its batch. Calls of one `kind` differ only in sizes and in numeric parameters."""

    kernel: str
    kind: str
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, kernel: str, example: Mapping[str, Abstract], params: Mapping[str, Static]) -> "Case":
        dtypes = [f"{name}:{x.dtype.name}" for name, x in example.items()]
        options = [f"{name}={_category(params[name])}" for name in sorted(params)]
        return cls(kernel, " ".join(dtypes + options), tuple(x.shape for x in example.values()))

    def distance(self, other: "Case") -> float:
        """How many doublings apart the sizes are, in all."""
        pairs = zip(sum(self.shapes, ()), sum(other.shapes, ()), strict=False)
        return sum(abs(math.log2(max(ours, 1) / max(theirs, 1))) for ours, theirs in pairs)


def _category(value: Static) -> str:
    """A parameter may have the attribute `tuned_as`, to say which part of it matters on a GPU or TPU."""
    value = getattr(value, "tuned_as", value)
    if value is None or isinstance(value, bool | str):
        return str(value)
    if isinstance(value, tuple):
        return f"({','.join(map(_category, value))})"
    return "number" if isinstance(value, int | float) else type(value).__name__


class Contender(NamedTuple):
    backend: str
    blocks: str = repr(None)  # The `repr` of one of its `block_sizes`.

    def __str__(self) -> str:
        return self.backend if self.blocks == repr(None) else f"{self.backend} {self.blocks}"


XLA = Contender("xla")


class Trial(NamedTuple):
    """How one contender fared on one call."""

    case: Case
    gradient: bool  # Whether the time includes the backward pass.
    contender: Contender
    outcome: Outcome
    seconds: float = 0.0  # Zero if it failed.
    detail: str = ""

    @classmethod
    def from_json(cls, fields: Sequence[Static]) -> "Trial":
        """Raises ValueError or TypeError for anything that is not a trial.

        Args:
            fields: A stored trial, as read from JSON.
        """
        (kernel, kind, shapes), gradient, (backend, blocks), outcome, seconds, detail = fields
        if outcome not in get_args(Outcome):
            raise ValueError(f"{outcome!r} is not an outcome")
        case = Case(str(kernel), str(kind), tuple(tuple(map(int, shape)) for shape in shapes))
        return cls(case, bool(gradient), Contender(str(backend), str(blocks)), outcome, float(seconds), str(detail))

    @property
    def is_usable(self) -> bool:
        return self.outcome in ("passed", "varies")


class Verdict(NamedTuple):
    """What is known for one call."""

    seconds: Mapping[Contender, float]  # On the nearest call that was tuned, the fastest first. None is barred.
    barred: Mapping[Contender, Outcome]  # By any call of the kind.

    @classmethod
    def on(cls, case: Case, trials: Iterable[Trial]) -> "Verdict":
        related = sorted(trial for trial in trials if (trial.case.kernel, trial.case.kind) == (case.kernel, case.kind))
        challengers = [trial for trial in related if trial.contender != XLA]
        if not challengers:
            return NO_VERDICT
        barred = {trial.contender: trial.outcome for trial in challengers if not trial.is_usable}

        # A forward pass cannot know whether a backward one follows, so a time with both takes precedence.
        nearest = min(challengers, key=lambda trial: (case.distance(trial.case), not trial.gradient))
        seconds: dict[Contender, float] = {}
        for trial in sorted(related, key=lambda trial: trial.seconds):
            is_nearest = trial.case == nearest.case and trial.gradient == nearest.gradient
            if is_nearest and trial.is_usable and trial.contender not in barred:
                seconds.setdefault(trial.contender, trial.seconds)
        return cls(seconds, barred)

    def wins(self, contender: Contender) -> bool:
        return self.seconds.get(contender, math.inf) < MARGIN * self.seconds.get(XLA, math.inf)

    def winners(self) -> list[Contender]:
        """Those that beat XLA, the fastest first."""
        return [contender for contender in self.seconds if self.wins(contender)]

    def best(self, contenders: Sequence[Contender]) -> Contender:
        """The fastest of these or, if none has a time, the first."""
        return min(contenders, key=lambda contender: self.seconds.get(contender, math.inf))


NO_VERDICT = Verdict({}, {})
