"""PageRank on a power-law graph against NetworKit, both stopping at an L1 change of 1e-6."""

import networkit
import numpy as np
import scipy.sparse

import sneppx_jax as sx
from experiments.benchmarks import matrices
from experiments.benchmarks.harness import Contender, race, report
from experiments.benchmarks.wide.scripts import ranks


def _their_graph(m: scipy.sparse.csr_array) -> networkit.Graph:
    sources, targets = m.nonzero()
    return networkit.GraphFromCoo((sources.astype(np.uint64), targets.astype(np.uint64)), m.shape[0], directed=True)


def contenders(m: scipy.sparse.csr_array) -> dict[str, Contender]:
    """Both ignore the weights."""
    A = sx.sparse.CSR.from_scipy(m.sign())
    graph = _their_graph(m)
    return {"ours": lambda: np.asarray(sx.sparse.pagerank(A).ranks), "NetworKit": lambda: ranks(graph)}


def main() -> None:
    m = matrices.power_law(1_000_000, 10_000_000)
    found = contenders(m)
    exact = ranks(_their_graph(m), tolerance=1e-12)
    errors = ", ".join(f"{name} {np.abs(f() - exact).sum():.1e}" for name, f in found.items())
    report("1 M nodes, 10 M edges", race(found), f"L1 error: {errors}")


if __name__ == "__main__":
    main()
