r"""Edge lists as people publish them. What the rules cannot settle is an error that names the option that does.

>>> matrix, ids = parse(b"# votes\nfrom,to,weight\n70,9,2.5\n", ReadOptions())
>>> ids.tolist(), matrix.toarray().tolist()
([9, 70], [[0.0, 0.0], [2.5, 0.0]])
"""

import dataclasses
import re

import numpy as np
import polars as pl
import scipy.sparse

from sneppx_jax._settings.graph_files import ReadOptions, either, option
from sneppx_jax.sparse import symmetry
from sneppx_jax.sparse.declarations import (
    DIRECTION,
    SOURCE,
    TARGET,
    WEIGHT,
    Declarations,
    endpoint_columns,
    read_declarations,
    titled,
    without_mark,
)
from sneppx_jax.sparse.edge_weights import read_weights
from sneppx_jax.sparse.node_ids import Nodes, number_nodes, number_two_sides
from sneppx_jax.sparse.table import (
    INTEGER,
    NUMBER,
    Line,
    Table,
    find_delimiter,
    first_true,
    read_table,
    split_unquoted,
    with_quotes_hidden,
)


def parse(data: bytes, options: ReadOptions) -> tuple[scipy.sparse.coo_array, np.ndarray]:
    """The matrix with each edge's weight at [source, target], and the id of each node."""

    def are_titles(fields: list[str]) -> bool:
        return endpoint_columns(fields) is not None if options.header is None else options.header

    table = read_table(data, options, are_titles)
    preamble = [comment for comment in table.comments if comment.number < table.lines[0]]
    declared = read_declarations(preamble)
    titles, table = _take_titles(table, preamble, options.header)
    if not table.lines:
        raise ValueError("there is a header but no edges")

    endpoints = endpoint_columns(titles) or _first_two_columns(titles)
    others = [index for index in range(len(table.columns)) if index not in endpoints]
    nodes = _read_nodes(table, endpoints, declared, options)
    if options.comments is None:
        _check_comments(table, nodes)
    if options.header is None and not titles and declared == Declarations():
        _check_first_row(table, nodes)
    if declared.edges is not None and len(table.lines) < declared.edges:
        raise ValueError(
            f"its comments declare {declared.edges} edges, but only {len(table.lines)} follow; "
            "if it is meant to be cut short, delete that comment"
        )

    weights = read_weights(table, titles, others, options, declared.weighted)
    matrix = scipy.sparse.coo_array((weights, tuple(nodes.numbers)), shape=(len(nodes.ids), len(nodes.ids)))
    directed = options.directed
    if directed is None:
        if (is_undirected := _undirected_rows(table, titles, others)) is not None:
            return _partly_undirected(matrix, is_undirected), nodes.ids
        directed = _is_directed(declared, preamble)
    if not directed:
        matrix = symmetry.undirected(matrix)
    return matrix, nodes.ids


def _take_titles(table: Table, preamble: list[Line], header: bool | None) -> tuple[list[str], Table]:
    """The column titles, if there are any, and the table of the edges alone."""
    if table.titles is not None:
        return table.titles, table
    if header is None and not _has_header(table):
        return _commented_titles(table, preamble), table
    if header is not None and not header:
        return [], table
    if table.row(0)[0] == "" and len(table.columns) > 2:  # A data frame's row numbers.
        table = dataclasses.replace(table, columns=table.columns[1:])
    return table.row(0), table.without_first_row()


def _has_header(table: Table) -> bool:
    line = table.lines[0]
    first = table.row(0)
    if endpoint_columns(first):
        return True
    if table.attributes is not None or any(re.match(NUMBER, cell) for cell in first):
        return False
    if not first[1]:
        raise ValueError(f"line {line}: {first} is not an edge; if it is a title, pass {option('skip_lines', line)}")
    later_ids = pl.concat(table.without_first_row().columns[:2])
    if later_ids.is_empty() or later_ids.is_in(first[:2]).any():
        return False
    if titled(WEIGHT, first[2:]) or later_ids.str.contains(INTEGER).all():
        return True
    raise ValueError(f"line {line}: {first} could be column titles or an edge; {either('header')}")


def _commented_titles(table: Table, preamble: list[Line]) -> list[str]:
    """SNAP and `numpy.savetxt` put the titles in the last comment above the rows."""
    if not preamble:
        return []
    text = without_mark(preamble[-1])
    titles = split_unquoted(text, find_delimiter(text))
    return titles if len(titles) == len(table.columns) and endpoint_columns(titles) else []


def _first_two_columns(titles: list[str]) -> tuple[int, int]:
    """Those of the source and the target, unless a title that is known says otherwise."""
    sources = titled(SOURCE, titles)
    targets = titled(TARGET, titles)
    misplaced = (sources and 0 not in sources) or (targets and 1 not in targets)
    if misplaced or ((sources or targets) and titled(f"{DIRECTION}|{WEIGHT}", titles[:2])):
        raise ValueError(f"the titles {titles} do not show where the nodes are; title their columns source and target")
    return 0, 1


def _read_nodes(table: Table, endpoints: tuple[int, int], declared: Declarations, options: ReadOptions) -> Nodes:
    for index in endpoints:
        column = table.columns[index]
        if column.dtype == pl.String and (row := first_true(column == "")) is not None:
            raise ValueError(f"line {table.lines[row]}: field {index + 1} should be a node, but is empty")
    sources, targets = (table.columns[index] for index in endpoints)
    if declared.bipartite:
        return number_two_sides(sources, targets, table.lines, options.names)
    return number_nodes([sources, targets], table.lines, options.names)


def _check_comments(table: Table, nodes: Nodes) -> None:
    """Refuse a comment that could as well be an edge from a node such as the hashtag #ai."""
    if not table.comments:
        return
    names = set(nodes.ids) if isinstance(nodes.ids[0], str) else set()
    for comment in table.comments:
        first, *rest = split_unquoted(with_quotes_hidden(comment.text), table.delimiter)
        fields = [first, *filter(None, rest)]
        if not 2 <= len(fields) <= len(table.columns) or endpoint_columns(fields) or re.match(r"[#%]+\W*$", first):
            continue
        if names:
            could_be_edge = first in names or re.match(r"[#%]\S", first)
        else:  # Among integers, #1 is a node that was commented out.
            could_be_edge = re.match(r"[#%][^\W\d]", first) and re.match(INTEGER, fields[1])
        if could_be_edge:
            raise ValueError(
                f"line {comment.number}: {comment.text[:60]!r} could be a comment or an edge; {either('comments')}"
            )


def _check_first_row(table: Table, nodes: Nodes) -> None:
    """Refuse a first row that counts the nodes and the edges after it, as METIS files and many others have."""
    first = table.row(0)
    edges = len(table.lines) - 1
    if edges < 2 or not all(re.match(INTEGER, cell) for cell in first):
        return
    numbers = [int(cell) for cell in first]
    node_counts = []
    if numbers[1] == edges:
        node_counts.append(numbers[0])
    if numbers[0] == edges and edges > 2:  # The rarer order. Two edges would too often fit it by chance.
        node_counts.append(numbers[1])
    if numbers[2:] == [edges]:  # Rows, columns and entries: Matrix Market without its banner.
        node_counts.append(max(numbers[:2]))
    if not node_counts:
        return
    later_ids = nodes.ids[np.unique([column[1:] for column in nodes.numbers])]
    counts_up = later_ids.dtype == np.int64 and later_ids[0] >= 0
    if any(count == len(later_ids) or (counts_up and count >= later_ids[-1]) for count in node_counts):
        line = table.lines[0]
        raise ValueError(
            f"line {line}: {' '.join(first)!r} is ambiguous: it could count the nodes and edges that follow, or be an "
            f"edge; pass {option('skip_lines', line)} for counts, or {option('header', False)} for an edge"
        )


def _undirected_rows(table: Table, titles: list[str], others: list[int]) -> np.ndarray | None:
    """Which edges lead both ways, if a column such as Gephi's Type says that any do."""
    for index in others if titles else []:
        if index in titled(WEIGHT, titles):
            continue
        cells = table.text(index).str.to_lowercase()
        if index not in titled(DIRECTION, titles) and not (cells == "undirected").any():
            continue
        is_flag = titles[index].lower().endswith("directed")
        one_way = ["directed", "true", "yes", "1"] if is_flag else ["directed"]
        both_ways = ["undirected", "false", "no", "0"] if is_flag else ["undirected", "mutual"]
        is_undirected = cells.is_in(both_ways)
        if not is_undirected.any():
            continue
        if (row := first_true(~is_undirected & ~cells.is_in(one_way))) is not None:
            raise ValueError(
                f"line {table.lines[row]}: {table.row(row)[index][:60]!r} in column {titles[index]!r} is neither "
                f"directed nor undirected; mend it, or {either('directed')}"
            )
        return is_undirected.to_numpy()
    return None


def _partly_undirected(m: scipy.sparse.coo_array, is_undirected: np.ndarray) -> scipy.sparse.coo_array:
    chosen = m.data[is_undirected], (m.row[is_undirected], m.col[is_undirected])
    both_ways = symmetry.undirected(scipy.sparse.coo_array(chosen, m.shape))
    rows = np.concatenate([m.row[~is_undirected], both_ways.row])
    columns = np.concatenate([m.col[~is_undirected], both_ways.col])
    weights = np.concatenate([m.data[~is_undirected], both_ways.data])
    return scipy.sparse.coo_array((weights, (rows, columns)), m.shape)


def _is_directed(declared: Declarations, preamble: list[Line]) -> bool:
    if declared.directed is not None:
        return declared.directed
    for comment in preamble:
        if re.search(r"\bundirected\b|\bdirected\W+(false|no|0)\b", comment.text, re.IGNORECASE):
            raise ValueError(
                f"line {comment.number}: {comment.text[:60]!r} may mean that edges lead both ways; {either('directed')}"
            )
    return True
