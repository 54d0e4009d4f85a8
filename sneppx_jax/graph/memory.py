"""The data that an executor holds for a graph's leaves."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax import quant
from sneppx_jax.graph import leaves
from sneppx_jax.graph.builder import GraphBuilder
from sneppx_jax.graph.emitter import blaming
from sneppx_jax.graph.ir import BITS, ElementType, Graph, Value, as_dtype

Leaf = Value | str
"""A leaf, or its name."""


class Memory:
    """The base of `Executor`. A method that raises has changed nothing."""

    def __init__(self, graph: GraphBuilder | Graph) -> None:
        if not isinstance(graph, GraphBuilder | Graph):
            raise TypeError(f"graph must be a GraphBuilder or a Graph, got {graph!r}")
        self._graph = graph.graph() if isinstance(graph, GraphBuilder) else graph
        self._given: dict[Value, Any] = {}
        self._scales: dict[Value, Array] = {}
        self._ready: dict[Value, Any] = {}  # What was given, packed and on the device, unless that could go stale.
        self._external: set[Value] = set()
        self._mapped: dict[Value, leaves.MappedFile] = {}

    def set_input(self, node_id: Leaf, data: Any, precision: ElementType | None = None) -> None:
        """Give any leaf a copy of an array, a list or raw bytes, or give it `quant.QuantizedWeights`.

        Floats are rounded to the leaf's type, but nothing is wrapped, truncated or overflows.
        """
        with blaming("set_input", {}):
            leaf = self._leaf(node_id, precision)
            if isinstance(data, quant.QuantizedWeights):
                self._graph.check_scalable("node_id", leaf)
                leaves.check_weights(leaf, data)
                self._graph.quantized.add(leaf)
                self._scales.pop(leaf, None)
            else:
                data = leaves.converted(leaf, data)
        self._hold(leaf, data)

    def set_external_input(self, node_id: Leaf, data: Any, precision: ElementType | None = None) -> bool:
        """Have each `execute` read the present contents of a NumPy array or buffer of the leaf's type.

        Returns whether it is read in place, as a row-major array is on a CPU if it starts at a multiple of 64 bytes.
        Any other is copied by each `execute`.
        """
        with blaming("set_external_input", {}):
            leaf = self._leaf(node_id, precision)
            array = leaves.viewed(leaf, data)
        self._hold(leaf, array)
        self._external.add(leaf)
        if leaf not in self._graph.quantized:
            shared = jax.device_put(array, may_alias=True)
            if shared.unsafe_buffer_pointer() == array.ctypes.data:
                self._ready[leaf] = shared
        return leaf in self._ready

    def mmap_weights(self, filename: Path | str, name: str | None = None, *, into: Leaf | None = None) -> Value:
        """Map a `.npy` file, or the tensor `name` of a safetensors file, which may be left out if there is only one.

        It goes `into` a leaf. By default that is the leaf with the tensor's name, which is declared if there is none.
        """
        with blaming("mmap_weights", {}):
            tensors = leaves.mapped(filename)
            file = leaves.MappedFile.at(filename)
            if name is None and len(tensors) == 1:
                (name,) = tensors
            if name not in tensors:
                raise ValueError(f"name must be one of the tensors in {filename}, {list(tensors)}; got {name!r}")
            data = tensors[name]
            if into is None and name not in self._graph.leaves:
                dtype = jax.dtypes.canonicalize_dtype(data.dtype.newbyteorder("="))
                # A trial in a graph of its own, so that a tensor which is refused declares nothing.
                data = leaves.stored(GraphBuilder().parameter(data.shape, name, dtype), data)
                into = GraphBuilder(self._graph).parameter(data.shape, name, dtype)
            leaf = self._leaf(name if into is None else into)
            self._hold(leaf, leaves.stored(leaf, data))
        if tensors[name].dtype == leaf.dtype:
            self._mapped[leaf] = file
        return leaf

    def set_grouped_scales(self, node_id: Leaf, group_size: int, num_groups: int, scales: ArrayLike) -> None:
        """Make an INT8 or INT4 `[out, in]` leaf stand for `integers[j, k] * scales[j, k // group_size]`."""
        with blaming("set_grouped_scales", {}):
            self._graph.check_scalable("node_id", leaf := self._leaf(node_id))
            if isinstance(self._given.get(leaf), quant.QuantizedWeights):
                raise ValueError(f"{leaf} holds QuantizedWeights, which have their scales; give it integers first")
            self._scales[leaf] = leaves.grouped_scales(leaf, group_size, num_groups, scales)
        self._graph.quantized.add(leaf)
        self._ready.pop(leaf, None)

    def _leaf(self, node_id: Leaf, precision: ElementType | None = None) -> Value:
        graph = self._graph
        if isinstance(node_id, str) and node_id not in graph.leaves:
            raise ValueError(f"no leaf is called {node_id!r}; the graph has {list(graph.leaves)}")
        leaf = graph.leaves[node_id] if isinstance(node_id, str) else graph.check("node_id", node_id)
        if graph.leaves.get(leaf.name) is not leaf:
            raise ValueError(f"{leaf} is computed or constant; only a declared leaf takes data")
        if precision is not None and as_dtype(precision) != leaf.dtype:
            raise TypeError(f"precision must be that of {leaf}, got {precision}")
        return leaf

    def _hold(self, leaf: Value, data: Any) -> None:
        self._drop(leaf)
        self._given[leaf] = data

    def _drop(self, leaf: Value) -> None:
        self._given.pop(leaf, None)
        self._ready.pop(leaf, None)
        self._external.discard(leaf)
        self._mapped.pop(leaf, None)

    def _check_files(self) -> None:
        """Reading a mapping whose file has changed gives other weights, or kills the process."""
        for file in set(self._mapped.values()):
            if file.was_rewritten():
                raise ValueError(f"{file.path} was rewritten while it was mapped; call mmap_weights again")

    def _gather(self, sources: list[Value]) -> list[Any]:
        """The data of these leaves, as a plan takes it."""
        if self._mapped:
            self._check_files()
        ready = self._ready
        try:
            return [ready[leaf] if leaf in ready else self._prepare(leaf) for leaf in sources]
        except KeyError:
            unset = [leaf for leaf in sources if leaf not in self._given and leaf not in self._graph.constants]
            raise ValueError(f"no data for {', '.join(map(repr, unset[::-1]))}; give it with set_input") from None

    def _prepare(self, leaf: Value) -> Any:
        data = self._given[leaf] if leaf not in self._graph.constants else self._graph.constants[leaf]
        if leaf in self._scales:
            data = quant.QuantizedWeights.from_groups(jnp.asarray(data, jnp.int8), self._scales[leaf], BITS[leaf.dtype])
        data = leaves.check_data(leaf, data)
        if leaf not in self._external:
            self._ready[leaf] = data = jax.device_put(data) if isinstance(data, np.ndarray) else data
        return data
