"""Find the weights in an edge list, and convert them to numbers."""

import ast
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from sneppx_jax._settings.graph_files import ReadOptions, either, option
from sneppx_jax.sparse.declarations import EDGE_ID, WEIGHT, titled
from sneppx_jax.sparse.table import NUMBER, Table, first_true

EARLIEST_TIMESTAMP = 19_000_101
"""1 January 1900 as YYYYMMDD. Unix times after August 1970 are larger still."""
FIRST_YEAR, LAST_YEAR = 1900, 2100

ONLY_A_WEIGHT = r"^\{'weight': ([-+.0-9e]+)\}$"


def read_weights(
    table: Table, titles: list[str], others: list[int], options: ReadOptions, declared: bool | None
) -> np.ndarray:
    """Each row's weight. `others` are the columns that hold no nodes, and `declared` is what the comments say."""
    weighted = options.weighted
    if weighted is None and others:
        weighted = declared
    if weighted is False:
        return np.ones(len(table.lines))
    if table.attributes is not None and not others:
        return _numbers(_attribute_weights(table.attributes, table.lines, weighted), table.lines, ".")

    index = _weight_column(table, titles, others, weighted)
    if index is None:
        return np.ones(len(table.lines))
    weights = _numbers(table.text(index), table.lines, options.decimal)
    if not weighted and not titles and _could_be_times(weights):
        raise ValueError(
            f"line {table.lines[0]}: {table.row(0)[index]!r} in column {index + 1} may be a time, not a weight; "
            + either("weighted")
        )
    return weights


def _weight_column(table: Table, titles: list[str], others: list[int], weighted: bool | None) -> int | None:
    line = table.lines[0]
    if not others:
        if weighted:
            raise ValueError(f"line {line}: there is no column of weights; leave out {option('weighted', True)}")
        return None
    with_weight_title = [index for index in titled(WEIGHT, titles) if index in others]
    if len(with_weight_title) == 1:
        return with_weight_title[0]
    if titles:  # Labels, remarks and the edges' own ids are no weights.
        numeric = [index for index in others if table.text(index).str.contains(NUMBER).any()]
        candidates = [index for index in numeric if index not in titled(EDGE_ID, titles)]
        if not candidates and not weighted:
            return None
        others = candidates or others
    index = others[0]
    if weighted or (not titles and len(others) == 1):
        return index
    title = f", titled {titles[index]!r}," if titles else ""
    raise ValueError(
        f"line {line}: {table.row(0)[index][:60]!r} in column {index + 1} of {len(table.columns)}{title} "
        f"may or may not be a weight; {either('weighted')}"
    )


def _could_be_times(values: np.ndarray) -> bool:
    """Most values are enough for timestamps, because a missing one is often written as 0."""
    mostly_timestamps = 2 * np.count_nonzero(values >= EARLIEST_TIMESTAMP) >= len(values)
    all_years = values.min() >= FIRST_YEAR and values.max() <= LAST_YEAR and not (values % 1).any()
    return bool(mostly_timestamps or all_years)


def _numbers(cells: pl.Series, lines: Sequence[int], decimal: str) -> np.ndarray:
    other_mark = "," if decimal == "." else "."
    with_points = cells if decimal == "." else cells.str.replace_many({",": ".", ".": ","})
    numbers = with_points.cast(pl.Float64, strict=False)
    if (row := first_true(~numbers.is_finite().fill_null(False))) is not None:
        cell = cells[row]
        has_other_mark = re.match(NUMBER, cell) and other_mark in cell
        remedy = option("decimal", other_mark) if has_other_mark else option("weighted", False)
        wanted = "a finite number without thousands marks" if re.search(r"\d\D\d{3}", cell) else "a finite number"
        raise ValueError(f"line {lines[row]}: the weight {cell[:60]!r} is not {wanted}; mend it, or pass {remedy}")
    zeros = (numbers == 0).arg_true()
    if (index := first_true(cells.gather(zeros).str.contains("^[^eE]*[1-9]"))) is not None:
        row = zeros[index]
        raise ValueError(f"line {lines[row]}: the weight {cells[row][:60]!r} is too small for float64; scale it up")
    return numbers.to_numpy()


def _attribute_weights(attributes: pl.Series, lines: Sequence[int], weighted: bool | None) -> pl.Series:
    """The text of the weight in each of NetworkX's dicts. Only the unusual ones are parsed one by one."""
    if (row := first_true(attributes.is_null())) is not None:
        raise ValueError(f"line {lines[row]}: it does not end in a dict of attributes as line {lines[0]} does")
    weights = attributes.str.extract(ONLY_A_WEIGHT)
    parsed: dict[str, str] = {}
    for row in (weights.is_null() & attributes.is_first_distinct()).arg_true():
        parsed[attributes[row]] = _attribute_weight(attributes[row], lines[row], weighted)
    return weights.fill_null(attributes.replace(parsed))


def _attribute_weight(text: str, line: int, weighted: bool | None) -> str:
    """The dict is parsed and never evaluated. As in NetworkX, an edge without a weight has weight 1."""
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):  # The last two mean that it is nested too deeply.
        tree = None
    if not isinstance(tree, ast.Dict):
        raise ValueError(f"line {line}: {text[:60]!r} is not a dict; mend it, or pass {option('weighted', False)}")
    pairs = zip(tree.keys, tree.values, strict=True)
    values = {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}
    keys = list(values)
    candidates = ["weight"] if "weight" in values else [keys[index] for index in titled(WEIGHT, keys)]
    if not candidates:
        return "1"
    key = candidates[0]
    if key != "weight" and not weighted:
        raise ValueError(f"line {line}: the attribute {key!r} may or may not be a weight; {either('weighted')}")
    weight = ast.get_source_segment(text, values[key]) or ""
    return re.sub(r"^np\.\w+\((.*)\)$", r"\1", weight).strip("'")  # NumPy 2 prints np.float64(3.0).
