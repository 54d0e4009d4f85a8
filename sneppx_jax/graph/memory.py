"""The data that an executor holds for a graph's leaves.

Args:
    node_id: The leaf, or its name.
    precision: If given, it must be the leaf's element type.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax import quant
from sneppx_jax.graph import leaves, saving
from sneppx_jax.graph.builder import GraphBuilder
from sneppx_jax.graph.declarations import STATE_LIFETIMES
from sneppx_jax.graph.emitter import error_context
from sneppx_jax.graph.ir import BITS, ElementType, Graph, Value, as_dtype
from sneppx_jax.graph.leaves import Buffer, Data

Leaf = Value | str
"""A leaf, or its name."""


class Memory:
    """The base of `Executor`. A method that raises has changed nothing."""

    def __init__(self, graph: GraphBuilder | Graph) -> None:
        if not isinstance(graph, GraphBuilder | Graph):
            raise TypeError(f"graph must be a GraphBuilder or a Graph, got {graph!r}")
        self._graph = graph.graph() if isinstance(graph, GraphBuilder) else graph
        self._given: dict[Value, Data] = {self._leaf(name): data for name, data in self._graph.weights.items()}
        self._scales: dict[Value, Array] = {}
        self._prepared: dict[Value, Data] = {}  # A cache of `_given`, packed and on the device.
        self._external: set[Value] = set()
        self._mapped: dict[Value, leaves.MappedFile] = {}

    def set_input(
        self, node_id: Leaf, data: Data | ArrayLike | Sequence | Buffer, precision: ElementType | None = None
    ) -> None:
        """Give any leaf a copy of an array, a list or raw bytes, or give it `quant.QuantizedWeights`.

        Floats are rounded to the leaf's type, but nothing is wrapped, truncated or overflows.

        Args:
            data: An array, a list, raw bytes or quantised weights.
        """
        with error_context("set_input", {}):
            leaf = self._leaf(node_id, precision)
            if isinstance(data, quant.QuantizedWeights):
                self._graph.check_scalable("node_id", leaf)
                leaves.check_weights(leaf, data)
                self._graph.quantized.add(leaf)
                self._scales.pop(leaf, None)
            else:
                data = leaves.copy_as_leaf(leaf, data)
        self._store(leaf, data)

    def set_external_input(
        self, node_id: Leaf, data: np.ndarray | Buffer, precision: ElementType | None = None
    ) -> bool:
        """Have each `execute` read the present contents of a NumPy array or buffer of the leaf's type.

        Returns whether it is read in place, as a row-major array is on a CPU if it starts at a multiple of 64 bytes.
        Any other is copied by each `execute`.

        Args:
            data: The array or buffer, which you may go on changing.
        """
        with error_context("set_external_input", {}):
            leaf = self._leaf(node_id, precision)
            array = leaves.view_as_leaf(leaf, data)
        self._store(leaf, array)
        self._external.add(leaf)
        if leaf not in self._graph.quantized:
            shared = jax.device_put(array, may_alias=True)
            is_in_place = shared.unsafe_buffer_pointer() == array.ctypes.data
            if is_in_place:
                self._prepared[leaf] = shared
        return leaf in self._prepared

    def mmap_weights(self, filename: Path | str, name: str | None = None, *, into: Leaf | None = None) -> Value:
        """Map a tensor in a file into a leaf, and return that leaf.

        Args:
            filename: A `.npy` or safetensors file.
            name: The tensor in a safetensors file. It may be left out if there is only one.
            into: The leaf. By default the one with the tensor's name, which is declared if there is none.
        """
        with error_context("mmap_weights", {}):
            tensors = leaves.map_tensors(filename)
            file = leaves.MappedFile.at(filename)
            if name is None and len(tensors) == 1:
                (name,) = tensors
            if name not in tensors:
                raise ValueError(f"name must be one of the tensors in {filename}, {list(tensors)}; got {name!r}")
            data: Array | np.ndarray = tensors[name]
            if into is None and name not in self._graph.leaves:
                dtype = jax.dtypes.canonicalize_dtype(data.dtype.newbyteorder("="))
                # Try the tensor on a leaf of another graph first, so that one which is refused declares nothing here.
                trial_leaf = GraphBuilder().parameter(data.shape, name, dtype)
                data = leaves.from_file_tensor(trial_leaf, data)
                into = GraphBuilder(self._graph).parameter(data.shape, name, dtype)
            leaf = self._leaf(name if into is None else into)
            self._store(leaf, leaves.from_file_tensor(leaf, data))
        if tensors[name].dtype == leaf.dtype:
            self._mapped[leaf] = file
        return leaf

    def set_grouped_scales(self, node_id: Leaf, group_size: int, num_groups: int, scales: ArrayLike) -> None:
        """Make an INT8 or INT4 `[out, in]` leaf stand for `integers[j, k] * scales[j, k // group_size]`.

        Args:
            group_size: The inputs that share a scale: a multiple of 32, or the whole row.
            num_groups: The groups in a row.
            scales: One for each row and group.
        """
        with error_context("set_grouped_scales", {}):
            leaf = self._leaf(node_id)
            self._graph.check_scalable("node_id", leaf)
            if isinstance(self._given.get(leaf), quant.QuantizedWeights):
                raise ValueError(f"{leaf} holds QuantizedWeights, which have their scales; give it integers first")
            self._scales[leaf] = leaves.grouped_scales(leaf, group_size, num_groups, scales)
        self._graph.quantized.add(leaf)
        self._prepared.pop(leaf, None)

    def save(self, path: Path | str) -> None:
        """Write the graph to a file, with the data of its parameters, gradients and optimizer state.

        An input is stored too if it is mapped from a file or quantised, or if it came with a loaded graph.

        Args:
            path: The file. One that exists is replaced, or stays as it was if this fails.
        """
        with error_context("save", {}):
            held = [leaf for leaf in self._graph.leaves.values() if leaf in self._given and self._is_weight(leaf)]
            weights = {leaf.name: data for leaf, data in zip(held, self._gather(held), strict=True)}
            saving.save(self._graph, weights, path)

    def _is_weight(self, leaf: Value) -> bool:
        """Cactus has no parameters, so its graphs keep their weights in inputs."""
        graph = self._graph
        is_from_file = leaf in self._mapped or leaf.name in graph.weights
        return leaf.lifetime in STATE_LIFETIMES or leaf in graph.quantized or is_from_file

    def _leaf(self, node_id: Leaf, precision: ElementType | None = None) -> Value:
        graph = self._graph
        leaf = graph.leaf(node_id) if isinstance(node_id, str) else graph.check("node_id", node_id)
        if not graph.is_leaf(leaf):
            raise ValueError(f"{leaf} is computed or constant; only a declared leaf takes data")
        if precision is not None and as_dtype(precision) != leaf.dtype:
            raise TypeError(f"precision must be that of {leaf}, got {precision}")
        return leaf

    def _store(self, leaf: Value, data: Data) -> None:
        self._drop(leaf)
        self._given[leaf] = data

    def _drop(self, leaf: Value) -> None:
        self._given.pop(leaf, None)
        self._prepared.pop(leaf, None)
        self._external.discard(leaf)
        self._mapped.pop(leaf, None)

    def _check_files(self) -> None:
        """Reading a mapping whose file has changed gives other weights, or kills the process."""
        for file in set(self._mapped.values()):
            if file.was_rewritten():
                raise ValueError(f"{file.path} was rewritten while it was mapped; call mmap_weights again")

    def _gather(self, sources: list[Value]) -> list[Data]:
        """The data of these leaves, as a plan takes it."""
        if self._mapped:
            self._check_files()
        prepared = self._prepared
        try:
            return [prepared[leaf] if leaf in prepared else self._prepare(leaf) for leaf in sources]
        except KeyError:  # Looking for missing leaves only now keeps a complete run fast.
            missing = [leaf for leaf in sources if leaf not in self._given and leaf not in self._graph.constants]
            names = ", ".join(repr(leaf) for leaf in reversed(missing))
            raise ValueError(f"no data for {names}; give it with set_input") from None

    def _prepare(self, leaf: Value) -> Data:
        """The data of a leaf or constant, packed if it has scales. Raises KeyError if there is none."""
        constants = self._graph.constants
        data = constants[leaf] if leaf in constants else self._given[leaf]
        if leaf in self._scales:
            integers = jnp.asarray(data, jnp.int8)
            data = quant.QuantizedWeights.from_groups(integers, self._scales[leaf], BITS[leaf.dtype])
        data = leaves.check_data(leaf, data)
        if leaf in self._external:
            return data  # A cached copy would go stale.
        if isinstance(data, np.ndarray):
            data = jax.device_put(data)
        self._prepared[leaf] = data
        return data
