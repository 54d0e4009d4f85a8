"""The builder, and its `compile`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import jax
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike
from jaxtyping import PyTree

import sneppx_jax as sx
from sneppx_jax import quant
from sneppx_jax._core.checks import check_int
from sneppx_jax.graph import saving
from sneppx_jax.graph.axes import Axes
from sneppx_jax.graph.batch import with_batch_size
from sneppx_jax.graph.elementwise import Elementwise
from sneppx_jax.graph.emitter import abstract_data, error_context
from sneppx_jax.graph.images import Images
from sneppx_jax.graph.ir import Graph, Lifetime, Value
from sneppx_jax.graph.leaves import Data, check_data, copy_as_leaf
from sneppx_jax.graph.plan import Plan, check_device, make_plan
from sneppx_jax.graph.products import Products

NamedData = Mapping[str, ArrayLike | quant.QuantizedWeights]
AbstractData = dict[str, ShapeDtypeStruct | quant.QuantizedWeights]


class Compiled(Protocol):
    """What `GraphBuilder.compile` returns."""

    def __call__(self, parameters: NamedData, inputs: NamedData, /, key: Array | None = None) -> PyTree[Array]: ...


class GraphBuilder(Elementwise, Axes, Images, Products):
    """Adds nodes to a graph. A method that raises has added nothing.

    Args:
        graph: The graph to add to, by default a new one.
    """

    def graph(self) -> Graph:
        """The graph being built."""
        return self._graph

    @property
    def parameters(self) -> dict[str, Value]:
        """The leaves that a compiled function takes in its first argument."""
        return {name: leaf for name, leaf in self._graph.leaves.items() if leaf.lifetime is Lifetime.PARAMETER}

    @property
    def inputs(self) -> dict[str, Value]:
        """All other leaves, which it takes in its second."""
        return {name: leaf for name, leaf in self._graph.leaves.items() if leaf.lifetime is not Lifetime.PARAMETER}

    @property
    def weights(self) -> dict[str, Array | quant.QuantizedWeights]:
        """The data that came with a loaded graph, by the names of its leaves."""
        return self._graph.weights

    def value(self, name: str) -> Value:
        """Look a value up, as to add to a loaded graph.

        Args:
            name: A leaf's name, or a label that only one value has.
        """
        return self._graph.named(name)

    def compile(
        self, outputs: PyTree[Value | str], *, device: sx.photonic.Device | None = None, training: bool | None = None
    ) -> Compiled:
        """The pure, jitted function `fn(parameters, inputs, key=None)` that computes a value or a pytree of them.

        Both arguments map the names of leaves to arrays, and need only hold those that the outputs depend on.
        The inputs set the batch size, and `key` draws the masks of dropout and the NPU's noise.

        Args:
            outputs: A value or its label, or a pytree of those.
            device: The chip for nodes with `backend=NPU`, by default the noise-free one.
            training: Whether dropout is on. By default it is in the calls that have a key.
        """
        check_device(device)
        plan = self._plan(outputs, device)
        structure = jax.tree.structure(outputs)

        @jax.jit
        def graph(parameters: NamedData, inputs: NamedData, key: Array | None = None) -> PyTree[Array]:
            sources = [_look_up(source, parameters, inputs) for source in plan.sources]
            results = plan.function(sources, key, plan.mode(sources, key, training))
            return jax.tree.unflatten(structure, results)

        return graph

    def argument_types(
        self, outputs: PyTree[Value | str], batch_size: int | None = None
    ) -> tuple[AbstractData, AbstractData]:
        """The shapes and dtypes of the parameters and the inputs that a compiled function needs, for `jax.export`.

        Args:
            outputs: As for `compile`.
            batch_size: Fixes the batch size. By default it stays symbolic.
        """
        if batch_size is not None:
            check_int(1, batch_size=batch_size)
        graph = self._graph
        needed = set(self._plan(outputs, device=None).sources)

        def type_of(leaf: Value) -> ShapeDtypeStruct | quant.QuantizedWeights:
            if batch_size is not None and leaf.batch_axis is not None:
                return ShapeDtypeStruct(with_batch_size(leaf.shape, batch_size), leaf.dtype)
            return abstract_data(leaf, leaf in graph.quantized)

        def types(leaves: dict[str, Value]) -> AbstractData:
            return {name: type_of(leaf) for name, leaf in leaves.items() if leaf in needed}

        return types(self.parameters), types(self.inputs)

    def save(self, path: Path | str, weights: NamedData | None = None) -> None:
        """Write the graph to one file, which `sx.graph.load` reads.

        Args:
            path: The file. One that exists is replaced, or stays as it was if this fails.
            weights: Data to store for some leaves by name, such as trained parameters. A loaded graph's own `weights`
                are stored for the others.
        """
        with error_context("save", {}):
            if not isinstance(weights, Mapping | None):
                raise TypeError(f"weights must be a dict from names to arrays, got a {type(weights).__name__}")
            checked = {}
            for name, data in {**self.weights, **(weights or {})}.items():
                leaf = self._graph.leaf(name)
                checked[name] = check_data(leaf, data) if leaf in self._graph.quantized else copy_as_leaf(leaf, data)
            saving.save(self._graph, checked, path)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language, with a box for each node, leaf and constant."""
        return self._graph.to_dot()

    def _plan(self, outputs: PyTree[Value | str], device: sx.photonic.Device | None) -> Plan:
        values = [self._graph.resolve("outputs", value) for value in jax.tree.leaves(outputs)]
        if not values:
            raise ValueError(f"outputs must hold at least one value, got {outputs!r}")
        return make_plan(self._graph, values, device)

    def __repr__(self) -> str:
        return repr(self._graph)

    def _repr_svg_(self) -> str | None:
        return self._graph._repr_svg_()


def _look_up(source: Value, parameters: NamedData, inputs: NamedData) -> Data:
    """The data of a constant, or of a leaf in the arguments of a compiled function."""
    if source in source.graph.constants:
        return source.graph.constants[source]
    is_parameter = source.lifetime is Lifetime.PARAMETER
    argument = "parameters" if is_parameter else "inputs"
    given = parameters if is_parameter else inputs
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict from names to arrays, got a {type(given).__name__}")
    if source.name not in given:
        raise ValueError(f"{argument} must have an entry for {source}, but has only {list(given)}")
    return check_data(source, given[source.name])
