"""What `accelerate` replaced, and why it left the rest."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Finding(NamedTuple):
    """One computation that `accelerate` recognised."""

    kind: str  # Such as "attention", "dense" or "convolution".
    detail: str  # The type of its result, and its options.
    where: str  # The named scopes around it, and the line that computes it.
    reason: str | None = None  # Why it was left alone.


@dataclass(frozen=True)
class Report:
    """The findings for one call. Printed, it has a line for each that differs, with their number.

    Attributes:
        replaced: The computations that run on a kernel.
        left: Those that were recognised and left alone, each with its `reason`.
    """

    replaced: tuple[Finding, ...]
    left: tuple[Finding, ...]

    def __repr__(self) -> str:
        lines = []
        for title, findings in (("Replaced", self.replaced), ("Left alone", self.left)):
            lines.append(f"{title}:" if findings else f"{title}: nothing")
            counts = Counter((x.kind, x.detail, x.reason) for x in findings)
            for (kind, detail, reason), count in counts.items():
                line = f"  {count} x {kind} {detail}".rstrip()
                lines.append(f"{line}: {reason}" if reason else line)
        return "\n".join(lines)
