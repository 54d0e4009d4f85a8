"""The options of the readers. Each is a keyword of `read` and `read_graph`, and a flag of the commands."""

import dataclasses
from typing import Literal

from sneppx_jax._core.value_checks import check_choice, check_int

UTF_8 = "utf-8-sig"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a file. All but `directed` and `encoding` concern edge lists alone."""

    directed: bool | None = None
    """False makes every edge lead both ways, and True only from source to target. None does as the file declares."""
    header: bool | None = None
    """Whether the first row holds column titles. None decides where that is clear."""
    weighted: bool | None = None
    """True takes the column titled as a weight, or else the third; False gives every edge weight 1."""
    names: bool = False
    """Take all ids as text. Otherwise a name in a column of mostly integers is an error."""
    comments: bool | None = None
    """Whether lines that start with # or % are comments. None says so, but refuses one that could be an edge."""
    delimiter: str | None = None
    """The character between fields; a space stands for any white space. None goes by the first row."""
    decimal: Literal[".", ","] = "."
    """The decimal mark of the weights."""
    skip_lines: int = 0
    """Lines to pass over at the top, such as a title."""
    encoding: str = UTF_8
    """The text's encoding. The default is UTF-8, with or without a byte-order mark."""

    def __post_init__(self) -> None:
        check_choice((None, True, False), directed=self.directed, header=self.header)
        check_choice((None, True, False), weighted=self.weighted, comments=self.comments)
        check_choice((True, False), names=self.names)
        check_choice((".", ","), decimal=self.decimal)
        check_int(0, skip_lines=self.skip_lines)
        if not isinstance(self.encoding, str):
            raise TypeError(f"encoding must be the name of one, such as 'latin-1'; got {self.encoding!r}")
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"delimiter must be one character, got {self.delimiter!r}")


def option(name: str, value: object) -> str:
    """An option as both Python and the command line spell it."""
    return f"{name}={value!r} (--{name.replace('_', '-')} {value})"


def either(name: str) -> str:
    """The remedy for a question that the file leaves open."""
    return f"pass {option(name, True)} or {option(name, False)}"
