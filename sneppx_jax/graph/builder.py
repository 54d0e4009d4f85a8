"""The builder, and its `compile`."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
from jax import Array

import sneppx_jax as sx
from sneppx_jax.graph.axes import Axes
from sneppx_jax.graph.elementwise import Elementwise
from sneppx_jax.graph.images import Images
from sneppx_jax.graph.ir import Graph, Lifetime, Value
from sneppx_jax.graph.leaves import check_data
from sneppx_jax.graph.plan import check_device, plan
from sneppx_jax.graph.products import Products


class Compiled(Protocol):
    def __call__(
        self, parameters: Mapping[str, Any], inputs: Mapping[str, Any], /, key: Array | None = None
    ) -> Any: ...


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

    def compile(self, outputs: Any, *, device: "sx.photonic.Device | None" = None) -> Compiled:
        """The pure, jitted function `fn(parameters, inputs, key=None)` that computes a value or a pytree of them.

        Both arguments map the names of leaves to arrays, and need only hold those that the outputs depend on.
        Nodes with `backend=NPU` run on `device`, by default the noise-free one, and `key` draws its noise.
        """
        values, structure = jax.tree.flatten(outputs)
        if not values:
            raise ValueError(f"outputs must hold at least one value, got {outputs!r}")
        check_device(device)
        part = plan(self._graph, [self._graph.check("outputs", x) for x in values], device)
        constants = self._graph.constants

        def data(leaf: Value, parameters: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
            kind, given = ("parameters", parameters) if leaf.lifetime is Lifetime.PARAMETER else ("inputs", inputs)
            if not isinstance(given, Mapping):
                raise TypeError(f"{kind} must be a dict from names to arrays, got a {type(given).__name__}")
            if leaf.name not in given:
                raise ValueError(f"{kind} must have an entry for {leaf}, but has only {list(given)}")
            return check_data(leaf, given[leaf.name])

        @jax.jit
        def graph(parameters: Mapping[str, Any], inputs: Mapping[str, Any], key: Array | None = None) -> Any:
            leaves = [constants[x] if x in constants else data(x, parameters, inputs) for x in part.sources]
            return jax.tree.unflatten(structure, part.function(leaves, key))

        return graph

    def __repr__(self) -> str:
        return repr(self._graph)

    def _repr_svg_(self) -> str:
        return self._graph._repr_svg_()
