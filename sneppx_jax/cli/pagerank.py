"""`sneppx pagerank`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro

import sneppx_jax as sx
from sneppx_jax._core.text import printable
from sneppx_jax._settings.graph_files import ReadOptions
from sneppx_jax.cli._options import Job, bind

File = Annotated[Path, tyro.conf.arg(metavar="FILE")]
Reading = Annotated[ReadOptions, tyro.conf.OmitArgPrefixes, tyro.conf.FlagConversionOff]


def pagerank(
    file: File,
    /,
    reading: Reading,
    top: int = 10,
    damping: float = 0.85,
    tolerance: float = 1e-6,
    max_iterations: int = 100,
) -> None:
    """Print the top nodes of a graph by PageRank, under the file's own ids.

    Args:
        file: An edge list, a Matrix Market file or a SciPy .npz. Edges lead from row to column.
        top: How many nodes to print.
        damping: The chance of following an edge rather than jumping.
        tolerance: Stop when the ranks change by at most this much in total.
        max_iterations: Fail after this many.
    """
    A, ids = sx.sparse.read_graph(file, **vars(reading))
    ranked = sx.sparse.top_nodes(A, ids, top, damping=damping, tolerance=tolerance, max_iterations=max_iterations)
    print("node\tpagerank")
    for node, rank in ranked:
        print(f"{printable(node)}\t{rank:.6g}")


def parse(arguments: Sequence[str]) -> Job:
    return bind(pagerank, arguments)
