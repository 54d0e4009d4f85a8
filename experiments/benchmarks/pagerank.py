"""PageRank on a power-law graph against NetworKit, both stopping at an L1 change of 1e-6."""

import networkit
import numpy as np

import sneppx_jax as sx
from experiments.benchmarks import matrices
from experiments.benchmarks.harness import race, report


def main() -> None:
    m = matrices.power_law(1_000_000, 10_000_000)
    m.data[:] = 1
    A, edges = sx.sparse.CSR.from_scipy(m), m.tocoo()
    graph = networkit.GraphFromCoo(
        (edges.row.astype(np.uint64), edges.col.astype(np.uint64)), m.shape[0], directed=True
    )

    def peer(tolerance: float = 1e-6) -> np.ndarray:
        sinks = networkit.centrality.SinkHandling.DistributeSinks
        algorithm = networkit.centrality.PageRank(graph, 0.85, tolerance, distributeSinks=sinks)
        algorithm.norm = networkit.centrality.Norm.L1_NORM
        return np.array(algorithm.run().scores())

    contenders = {"ours": lambda: np.asarray(sx.sparse.pagerank(A).ranks), "NetworKit": peer}
    exact = peer(1e-12)
    errors = ", ".join(f"{name} {np.abs(f() - exact).sum():.1e}" for name, f in contenders.items())
    report("1 M nodes, 10 M edges", race(contenders), f"L1 error: {errors}")


if __name__ == "__main__":
    main()
