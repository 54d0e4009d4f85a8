"""A shape-checked graph over `ops`, which compiles to a pure function or runs in an executor.

>>> import numpy as np
>>> g = GraphBuilder()
>>> y = g.relu(g.matmul(g.input((1, 2), "x"), g.parameter((2, 2), "w")))
>>> g.compile(y)({"w": np.float32([[1, -1], [1, -1]])}, {"x": np.float32([[1, 2]])}).tolist()
[[3.0, 0.0]]
"""

from sneppx_jax.graph import export
from sneppx_jax.graph.batch import BATCH
from sneppx_jax.graph.builder import GraphBuilder
from sneppx_jax.graph.executor import Executor
from sneppx_jax.graph.ir import ComputeBackend, Graph, Lifetime, Node, Precision, Value
from sneppx_jax.graph.loading import load
from sneppx_jax.ops import Activation, BatchNormGrads, BatchNormResult, ConvGeometry, PoolResult, TensorLayout
from sneppx_jax.tensor import DType

export.register_types()

NO_VALUE = None
"""Stands for an operand that is left out, such as a convolution's bias."""

__all__ = [
    "BATCH", "NO_VALUE", "Activation", "BatchNormGrads", "BatchNormResult", "ComputeBackend", "ConvGeometry", "DType",
    "Executor", "Graph", "GraphBuilder", "Lifetime", "Node", "PoolResult", "Precision", "TensorLayout", "Value", "load",
]  # fmt: skip
