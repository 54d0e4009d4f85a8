"""Tables of text, and diagrams in Graphviz's DOT language. This module knows nothing of what they show."""

import shutil
import subprocess
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sneppx_jax._core.text import printable

# In characters. Graphviz refuses a string of more than 16 kB.
_MAX_LINE = 60
_MAX_TOOLTIP = 1000


class Box(NamedTuple):
    """One box of a diagram."""

    id: int
    lines: Sequence[str]  # Any text, which is shown as it is.
    tooltip: str  # Not for users' text: Graphviz reads the backslashes in a tooltip twice.
    color: str
    sources: Sequence[int]  # The boxes from which an arrow comes to this one.


def table(rows: Iterable[Sequence[str]]) -> str:
    """The rows as lines of plain text, in aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def to_dot(boxes: Iterable[Box], caption: str = "") -> str:
    """A diagram that flows from the top down."""
    statements = [
        f'graph [label="{_escape(caption, _MAX_LINE)}", fontname=Courier, fontsize=10, ranksep=0.3]',
        'node [shape=box, style="rounded,filled", color=gray50, fontname=Courier, fontsize=10]',
        "edge [color=gray50, arrowsize=0.7]",
    ]
    for box in boxes:
        label = r"\n".join(_escape(line, _MAX_LINE) for line in box.lines)
        tooltip = _escape(box.tooltip, _MAX_TOOLTIP)
        statements.append(f'{box.id} [label="{label}", tooltip="{tooltip}", fillcolor="{box.color}"]')
        statements += [f"{source} -> {box.id}" for source in box.sources]
    body = "".join(f"  {statement}\n" for statement in statements)
    return f"digraph sneppx {{\n{body}}}\n"


def _escape(text: str, max_length: int) -> str:
    """`text` for the inside of a quoted string, where Graphviz would act on backslashes, quotes and HTML entities."""
    text = printable(text)
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def to_svg(dot: str) -> str | None:
    """The diagram as Graphviz draws it, or None if Graphviz is not installed."""
    program = shutil.which("dot")
    if program is None:
        return None
    return subprocess.run([program, "-Tsvg"], input=dot, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
