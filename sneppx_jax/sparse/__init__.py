"""Sparse matrices as immutable pytrees, their products, and PageRank."""

from sneppx_jax.sparse.ell import ELL
from sneppx_jax.sparse.files import read, read_graph
from sneppx_jax.sparse.matrix import CSR, Optimized, SparseMatrix, Transposed
from sneppx_jax.sparse.measure import Timing, benchmark
from sneppx_jax.sparse.ranking import ConvergenceWarning, PageRank, pagerank, top_nodes
from sneppx_jax.sparse.read_options import ReadOptions
from sneppx_jax.sparse.strategies import SpMVConfig, auto_config, spmv

__all__ = [
    "CSR",
    "ELL",
    "ConvergenceWarning",
    "Optimized",
    "PageRank",
    "ReadOptions",
    "SpMVConfig",
    "SparseMatrix",
    "Timing",
    "Transposed",
    "auto_config",
    "benchmark",
    "pagerank",
    "read",
    "read_graph",
    "spmv",
    "top_nodes",
]
