"""What an edge list says about itself: its column titles, and the comments that KONECT and SNAP put at its top."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sneppx_jax.sparse.table import Line

# Column titles, in lower case and with nothing but their letters and digits.
SOURCE = r"(source|src|from|start|origin)(node)?(id)?|(node|id|vertex)1"
TARGET = r"(target|dst|dest|destination|to|end)(node)?(id)?|(node|id|vertex)2"
WEIGHT = r"(edge)?weights?|value|count|w|sign"
DIRECTION = r"(edge)?(type|direction)|(is)?directed"
EDGE_ID = r"(edge)?id"

# Comments, in lower case and without their mark.
KONECT = r"(?P<format>sym|asym|bip)(\s+(?P<weights>\w*(weighted|positive|signed)|dynamic))?"
KONECT_COUNTS = r"(?P<edges>[0-9]+)\s+[0-9]+\s+[0-9]+"
SNAP = r"(?P<direction>(un)?directed)( (graph|network)\b.*)?"
SNAP_COUNTS = r"nodes:\s*[0-9]+\s+edges:\s*(?P<edges>[0-9]+)"


class Declarations(NamedTuple):
    """None stands for what the comments do not say."""

    directed: bool | None = None
    weighted: bool | None = None  # Whether a third column holds weights.
    bipartite: bool = False  # Sources and targets are different nodes, even where their ids are equal.
    edges: int | None = None


def read_declarations(comments: Sequence[Line]) -> Declarations:
    declared = Declarations()
    is_konect = False
    for comment in comments:
        text = without_mark(comment).lower()
        if found := re.fullmatch(KONECT, text):
            is_konect = True
            declared = declared._replace(
                directed=found["format"] == "asym",
                weighted=found["weights"] != "unweighted" if found["weights"] else None,
                bipartite=found["format"] == "bip",
            )
        elif (found := re.fullmatch(SNAP, text)) and declared.directed is None:
            declared = declared._replace(directed=found["direction"] == "directed")
        elif found := re.fullmatch(KONECT_COUNTS if is_konect else SNAP_COUNTS, text):
            declared = declared._replace(edges=int(found["edges"]))
    return declared


def without_mark(comment: Line) -> str:
    """Spreadsheets pad a comment with delimiters, which go too."""
    return comment.text.strip().lstrip("#%").strip(" \t,;")


def titled(pattern: str, titles: Sequence[str]) -> list[int]:
    """The indices of the titles that match."""
    return [index for index, title in enumerate(titles) if re.fullmatch(pattern, re.sub(r"[\W_]", "", title.lower()))]


def endpoint_columns(titles: Sequence[str]) -> tuple[int, int] | None:
    """The indices of the source and the target, if the titles name one of each."""
    sources = titled(SOURCE, titles)
    targets = titled(TARGET, titles)
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 else None
