"""A text file whose first rows settle what the columns mean. If the rest is plain numbers, it is never decoded."""

import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SHORT = 1024
"""Bytes of rows below which the general rules are fast enough."""


class TextFile(NamedTuple):
    data: bytes
    encoding: str

    def text(self, end: int | None = None) -> str:
        """Any line end becomes a line feed."""
        return io.TextIOWrapper(io.BytesIO(self.data[:end]), self.encoding).read()

    def head(self, rows: int, skipped: int = 0) -> int:
        """The bytes in `skipped` lines, any comments, and then `rows` lines. It is 0 unless much follows them."""
        lines = rb"(?:\xef\xbb\xbf)?+(?:.*+\n){%d}+(?:\s*+[#%%].*+\n)*+\s*+(?:.*+\n){%d}+"
        found = re.match(lines % (min(skipped, len(self.data)), rows), self.data)
        return found.end() if found and found.end() + SHORT < len(self.data) else 0

    def columns(self, start: int, delimiter: str, kinds: Sequence[type]) -> list[np.ndarray] | None:
        """Those after byte `start`, as `int` or `float`, or None unless every field is spelled in the usual way."""
        from sneppx_kernels import tables  # It imports Numba.

        return tables.columns(self.data, start, delimiter, kinds)
