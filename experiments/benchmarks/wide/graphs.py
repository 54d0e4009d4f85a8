"""Sparse algebra, solvers, graph files, PageRank and graph networks."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.io
import scipy.sparse
from jax.experimental.sparse import BCSR

from experiments.benchmarks import graph_networks, matrices, pagerank, solvers
from experiments.benchmarks.wide.task import Setting, Timings, timed
from sneppx_jax import sparse


def _graph(s: Setting) -> scipy.sparse.csr_array:
    edges = s.size(1_001, 200_003)
    return matrices.power_law(edges // 9, edges)


def edge_list(s: Setting) -> tuple[scipy.sparse.csr_array, Path]:
    m = _graph(s)
    sources, targets = m.nonzero()
    path = s.folder / "edges.txt"
    path.write_text("".join(map("{} {}\n".format, sources.tolist(), targets.tolist())))
    return m, path


def _timed_matrices(ours: Callable[[], Any], theirs: Callable[[], Any]) -> dict[str, float]:
    """Each gives a sparse matrix or an array."""
    found = ours()
    error = abs((found.to_scipy() if isinstance(found, sparse.SparseMatrix) else np.asarray(found)) - theirs()).max()
    assert error < 1e-4 * abs(theirs()).max()
    return timed({"ours": lambda: jax.block_until_ready(ours()), "SciPy": theirs}, tolerance=None)


def algebra(s: Setting) -> Timings:
    """The same expressions on both sides, outside `jit`."""
    m = _graph(s)
    mesh = solvers.poisson(round(m.nnz**0.5 / 2), 2).astype(np.float32)
    rows = np.random.default_rng(0).permutation(m.shape[0])[::3]
    theirs = m, m.T.tocsr(), mesh
    ours = tuple(map(sparse.CSR.from_scipy, theirs))
    expressions: dict[str, Callable[..., Any]] = {
        "A + B": lambda A, B, _: A + B,
        "A * B": lambda A, B, _: A * B,
        "A @ A, of a mesh": lambda _, __, A: A @ A,
        "A[rows]": lambda A, *_: A[rows],
        "A.sum(0)": lambda A, *_: A.sum(0),
        "A.T.tocsr()": lambda A, *_: A.T.tocsr(),
    }
    for name, expression in expressions.items():
        calls = (functools.partial(expression, *operands) for operands in (ours, theirs))
        yield f"{name}, {m.nnz:,} entries", _timed_matrices(*calls)


def _loadtxt(path: Path) -> scipy.sparse.csr_array:
    ids, ends = np.unique(np.loadtxt(path, np.int64), return_inverse=True)
    return scipy.sparse.csr_array((np.ones(len(ends), np.float32), ends.T), (len(ids),) * 2)


def read_matrix(s: Setting) -> Timings:
    m, edges = edge_list(s)
    market = s.folder / "matrix.mtx"
    scipy.io.mmwrite(market, m)
    yield f"an edge list of {m.nnz:,}", _timed_matrices(lambda: sparse.read(edges), lambda: _loadtxt(edges))
    calls = lambda: sparse.read(market), lambda: scipy.io.mmread(market, spmatrix=False).tocsr()
    yield f"Matrix Market, {m.nnz:,} entries", _timed_matrices(*calls)


def from_scipy(s: Setting) -> Timings:
    """JAX's own class does not check the indices."""
    m = _graph(s)
    calls = {
        "ours": lambda: sparse.CSR.from_scipy(m).values.sum().item(),
        "BCSR": lambda: BCSR.from_scipy_sparse(m).data.sum().item(),
    }
    yield f"{m.nnz:,} entries", timed(calls)


def solve(s: Setting) -> Timings:
    """CG with Jacobi on both sides."""
    m = solvers.poisson(s.choose(7, 81), 3).astype(np.float32)
    found = solvers.with_jacobi(m)
    yield f"{m.shape[0]:,} unknowns", timed(found, tolerance=2e-2)


def rank(s: Setting) -> Timings:
    m = _graph(s)
    yield f"PageRank, {m.nnz:,} edges", timed(pagerank.contenders(m), tolerance=1e-5)


def _network_step(kind: str, their_form: str, edges: int) -> Timings:
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    found = graph_networks.contenders(kind, edges // 20, edges)
    yield f"{edges:,} edges", timed({"ours": found["ours"], "PyTorch Geometric": found[their_form]})


def gcn(s: Setting) -> Timings:
    """A training step, beside PyTorch Geometric's fastest form."""
    return _network_step("GCN", "EdgeIndex", edges=s.size(1_001, 500_003))


def gat(s: Setting) -> Timings:
    """Beside an eager `GATConv`, whose memory limits the size. The benchmark `graph_networks` also compiles it."""
    return _network_step("GAT", "edge list", edges=s.size(1_001, 50_003))


TASKS = algebra, read_matrix, from_scipy, solve, rank, gcn, gat
