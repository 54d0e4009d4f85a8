"""Sparse matrices as immutable pytrees: their algebra, graph networks, linear solvers and PageRank."""

from sneppx_jax._settings.graph_files import ReadOptions
from sneppx_jax.sparse.construct import block_diag, diags, eye, hstack, kron, stack, vstack
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.ell import ELL
from sneppx_jax.sparse.failures import ConvergenceWarning
from sneppx_jax.sparse.files import read, read_graph
from sneppx_jax.sparse.graphs import MultiHead, aggregate, sddmm, softmax
from sneppx_jax.sparse.matrix import SparseMatrix
from sneppx_jax.sparse.measure import Timing, benchmark
from sneppx_jax.sparse.multigrid import Multigrid
from sneppx_jax.sparse.optimized import Optimized
from sneppx_jax.sparse.ranking import PageRank, pagerank, top_nodes
from sneppx_jax.sparse.solvers import Solution, solve
from sneppx_jax.sparse.strategies import SpMVConfig, auto_config, spmv
from sneppx_jax.sparse.transposed import Transposed

__all__ = [
    "CSR",
    "ELL",
    "ConvergenceWarning",
    "MultiHead",
    "Multigrid",
    "Optimized",
    "PageRank",
    "ReadOptions",
    "Solution",
    "SpMVConfig",
    "SparseMatrix",
    "Timing",
    "Transposed",
    "aggregate",
    "auto_config",
    "benchmark",
    "block_diag",
    "diags",
    "eye",
    "hstack",
    "kron",
    "pagerank",
    "read",
    "read_graph",
    "sddmm",
    "softmax",
    "solve",
    "spmv",
    "stack",
    "top_nodes",
    "vstack",
]
