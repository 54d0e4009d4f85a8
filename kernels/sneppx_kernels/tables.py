"""Read rows of plainly spelled numbers on the host, checking and converting them in one pass.

Anything unusual is declined, so the caller's general rules decide what it means. That includes a decimal whose nearest
float64 cannot be told from 106 bits of it.
"""

import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sneppx_kernels.runtime import bridge, cache
from sneppx_kernels.runtime.native import WORD, read8, write
from sneppx_kernels.runtime.target import inlined
from sneppx_kernels.runtime.vector import Emitter, operation

TAB, NEWLINE, RETURN, SPACE, PLUS, MINUS, POINT, ZERO, LOWER_E = b"\t\n\r +-.0e"
DECLINED = -1
MAX_DIGITS, MAX_EXPONENT = 19, 250
PART_BYTES = 1 << 20
"""The least text that pays for a thread."""

_EXACT = [Fraction(10) ** exponent for exponent in range(-MAX_EXPONENT, MAX_EXPONENT + 1)]
_POWERS = np.array([(float(power), float(power - Fraction(float(power)))) for power in _EXACT])
"""Each power of ten as a float64 and what that leaves out."""


@operation(lambda x, y, z: types.float64)
def _fused(emit: Emitter, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """`x * y + z` with one rounding, on any processor."""
    return emit.llvm("fma.f64", x.type, x, y, z)


@inlined
def _digits(at: int, value: np.uint64) -> tuple[int, np.uint64]:
    """Append the digits at an address to a value, which may wrap. Gives the address after them too."""
    while 0 <= read8(at) - ZERO < 10:
        at, value = at + 1, value * np.uint64(10) + np.uint64(read8(at) - ZERO)
    return at, value


@inlined
def _integer(at: int) -> tuple[int, Any]:
    """As Python would print it: 007, +7 and -0 are declined."""
    negative = read8(at) == MINUS
    start = at + negative
    end, value = _digits(start, np.uint64(0))
    if not 0 < end - start < MAX_DIGITS or (read8(start) == ZERO and end > at + 1):
        return DECLINED, 0
    return end, -np.int64(value) if negative else np.int64(value)


@inlined
def _scaled(digits: np.uint64, exponent: int) -> float:
    """The float64 nearest to `digits * 10 ** exponent`, or NaN if that is too close to call."""
    high, power, rest = np.float64(digits), _POWERS[exponent + MAX_EXPONENT, 0], _POWERS[exponent + MAX_EXPONENT, 1]
    low, product = np.float64(np.int64(digits - np.uint64(high))), high * power
    error, doubt = _fused(high, power, -product) + (high * rest + low * power), product * 2.0**-95
    return product + error if product + (error - doubt) == product + (error + doubt) else np.nan


@inlined
def _real(at: int) -> tuple[int, Any]:
    """The address after a decimal, and the bits of its value."""
    sign = read8(at)
    start = at + (sign in (MINUS, PLUS))
    at, digits = _digits(start, np.uint64(0))
    count, exponent = at - start, 0
    if read8(at) == POINT:
        end, digits = _digits(at + 1, digits)
        at, count, exponent = end, count + end - at - 1, at + 1 - end
    if count == 0:
        return DECLINED, 0
    while count > MAX_DIGITS and (read8(start) == ZERO or read8(start) == POINT):
        start, count = start + 1, count - (read8(start) == ZERO)
    if read8(at) | SPACE == LOWER_E:
        mark = read8(at + 1)
        start = at + 1 + (mark in (MINUS, PLUS))
        at, power = _digits(start, np.uint64(0))
        if not 0 < at - start < 5:
            return DECLINED, 0
        exponent += int(np.int64(power)) * (-1 if mark == MINUS else 1)
    value = _scaled(digits, exponent) if count <= MAX_DIGITS and abs(exponent) <= MAX_EXPONENT else np.nan
    return DECLINED if np.isnan(value) else at, np.float64(-value if sign == MINUS else value).view(np.int64)


@inlined
def _after_blanks(at: int, delimiter: int) -> int:
    while read8(at) == SPACE or (read8(at) == TAB and delimiter != TAB):
        at += 1
    return at


def _count_lines(start: int, end: int) -> int:
    count = 0
    for at in range(start, end):
        count += read8(at) == NEWLINE
    return count


def _read_rows(at: int, end: int, delimiter: int, width: int, reals: int, table: int, column_bytes: int) -> int:
    """Gives their number. The text ends with a newline, which stops every scan. Bit i of `reals` types field i."""
    rows = 0
    while at < end:
        at = _after_blanks(at, delimiter)
        if read8(at) != NEWLINE and read8(at) != RETURN:
            for field in range(width):
                after, word = _real(at) if reals >> field & 1 else _integer(at)
                if after == DECLINED:
                    return DECLINED
                write(table + field * column_bytes + rows * WORD, word)
                at = _after_blanks(after, delimiter)
                if field + 1 < width:
                    if read8(after if delimiter == SPACE else at) not in (delimiter, TAB):
                        return DECLINED
                    at = _after_blanks(at + (delimiter != SPACE), delimiter)
            rows += 1
        at += read8(at) == RETURN
        if read8(at) != NEWLINE:
            return DECLINED
        at += 1
    return rows


@functools.cache
def _compiled() -> list[Any]:
    return [cache.host_function(f"tables{function.__name__}", function) for function in (_count_lines, _read_rows)]


def columns(text: bytes, start: int, delimiter: str, kinds: Sequence[type]) -> list[np.ndarray] | None:
    """The columns of `text[start:]` as int64 or float64, by their `kinds`, or None. A space stands for any blanks."""
    if bridge.unsupported(np.dtype(np.float32)) or delimiter not in " \t,;" or len(kinds) > 32:
        return None
    text = text if text.endswith(b"\n") else text + b"\n"
    count, address = min(bridge.CORES, 1 + (len(text) - start) // PART_BYTES), np.frombuffer(text, np.uint8).ctypes.data
    cuts = [text.index(b"\n", start + (len(text) - start) * part // count) + 1 for part in range(1, count)]
    parts = list(itertools.pairwise(address + cut for cut in (start, *cuts, len(text))))
    (count_lines, read_rows), reals = _compiled(), sum(1 << i for i, kind in enumerate(kinds) if kind is float)
    with ThreadPoolExecutor(count) as pool:
        each = pool.map if count > 1 else map
        *firsts, lines = itertools.accumulate(each(lambda part: count_lines(*part), parts), initial=0)
        table = np.empty((len(kinds), lines), np.int64)

        def read(part: tuple[int, int], first: int) -> int:
            return read_rows(*part, ord(delimiter), len(kinds), reals, table.ctypes.data + WORD * first, WORD * lines)

        rows = list(each(read, parts, firsts))
    if DECLINED in rows:
        return None
    if sum(rows) < lines:  # Some were blank.
        table = np.hstack([table[:, first : first + n] for first, n in zip(firsts, rows, strict=True)])
    return [column.view(np.float64) if kind is float else column for column, kind in zip(table, kinds, strict=True)]
