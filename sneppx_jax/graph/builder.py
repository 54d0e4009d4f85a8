"""The builder, and its `compile`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import jax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

import sneppx_jax as sx
from sneppx_jax import quant
from sneppx_jax.graph.axes import Axes
from sneppx_jax.graph.elementwise import Elementwise
from sneppx_jax.graph.images import Images
from sneppx_jax.graph.ir import Graph, Lifetime, Value
from sneppx_jax.graph.leaves import Data, check_data
from sneppx_jax.graph.plan import check_device, make_plan
from sneppx_jax.graph.products import Products

NamedData = Mapping[str, ArrayLike | quant.QuantizedWeights]


class Compiled(Protocol):
    """What `GraphBuilder.compile` returns."""

    def __call__(self, parameters: NamedData, inputs: NamedData, /, key: Array | None = None) -> PyTree[Array]: ...


class GraphBuilder(Elementwise, Axes, Images, Products):
    """Adds nodes to `graph`, or to a new one. A method that raises has added nothing."""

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

    def compile(self, outputs: PyTree[Value], *, device: "sx.photonic.Device | None" = None) -> Compiled:
        """The pure, jitted function `fn(parameters, inputs, key=None)` that computes a value or a pytree of them.

        Both arguments map the names of leaves to arrays, and need only hold those that the outputs depend on.
        Nodes with `backend=NPU` run on `device`, by default the noise-free one, and `key` draws its noise.
        """
        values, structure = jax.tree.flatten(outputs)
        if not values:
            raise ValueError(f"outputs must hold at least one value, got {outputs!r}")
        check_device(device)
        values = [self._graph.check("outputs", value) for value in values]
        plan = make_plan(self._graph, values, device)

        @jax.jit
        def graph(parameters: NamedData, inputs: NamedData, key: Array | None = None) -> PyTree[Array]:
            sources = [_look_up(source, parameters, inputs) for source in plan.sources]
            return jax.tree.unflatten(structure, plan.function(sources, key))

        return graph

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language, with a box for each node, leaf and constant."""
        return self._graph.to_dot()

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
