"""How a node gets into a graph: all is checked first, so a mistake leaves the graph as it was."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct

from sneppx_jax import quant
from sneppx_jax._checks import check_choice
from sneppx_jax.graph.ir import ComputeBackend, Graph, Lifetime, Node, Value
from sneppx_jax.ops import TensorLayout

Operands = Mapping[str, Value | None]


@contextlib.contextmanager
def blaming(op: str, operands: Mapping[str, object]) -> Iterator[None]:
    """Put the operation, its operands and their shapes in front of an error."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        call = ", ".join(f"{name}={value}" for name, value in operands.items() if isinstance(value, Value))
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{op}({call}): {error}") from None


class Emitter:
    """The base of `GraphBuilder`, which its groups of operations share."""

    def __init__(self, graph: Graph | None = None) -> None:
        if not isinstance(graph, Graph | None):
            raise TypeError(f"graph must be a Graph to add to, or None for a new one; got {graph!r}")
        self._graph = graph or Graph()
        self._inferred: dict[Any, list[ShapeDtypeStruct]] = {}

    def _emit(self, function: Callable[..., Any], operands: Operands, **settings: Any) -> Value:
        """Add a node with one result. The settings are those of `_emit_all`."""
        (value,) = self._emit_all(function, operands, **settings)
        return value

    def _emit_all(
        self,
        function: Callable[..., Any],
        operands: Operands,
        *,
        op: str | None = None,
        backend: ComputeBackend = ComputeBackend.CPU,
        needs: TensorLayout | None = None,
        gives: TensorLayout | None = None,
        name: str | None = None,
        lifetime: Lifetime = Lifetime.ACTIVATION,
        into: Value | None = None,
        optional: str | None = None,
        scaled: str | None = None,
        **options: Any,
    ) -> tuple[Value, ...]:
        """Add the node `function(*operands.values(), **options)`, with result types from `jax.eval_shape`.

        Args:
            op: What to call it, if not by the function's name.
            needs: The layout that operands of four axes must have; by default any, if they agree.
            gives: The layout of results of four axes; by default that of the operands.
            into: A declared value that takes the result, in place of a new one.
            optional: The operand that may be None.
            scaled: The operand that stands for quantised weights.
        """
        graph, op = self._graph, op or function.__name__
        with blaming(op, operands):
            check_choice(tuple(ComputeBackend), backend=backend)
            check_name(name)
            given = {key: graph.check(key, x) for key, x in operands.items() if x is not None or key != optional}
            self._check_quantized(given, scaled)
            layout = _common_layout(given, needs)
            fixed = tuple((key, _static(key, option)) for key, option in options.items())
            types = self._infer(function, operands, fixed, scaled)
        outputs = (
            (into,) if into else tuple(self._new(t.shape, t.dtype, lifetime, gives or layout, name) for t in types)
        )
        node = Node(len(graph.nodes), op, function, tuple(operands.values()), fixed, outputs, ComputeBackend(backend))
        graph.nodes.append(node)
        graph.producers.update(dict.fromkeys(outputs, node))
        graph.read.update(given.values())
        graph.quantized.update([given[scaled]] if scaled else [])
        return outputs

    def _new(
        self, shape: tuple[int, ...], dtype: np.dtype, lifetime: Lifetime, layout: TensorLayout | None, name: str | None
    ) -> Value:
        layout = TensorLayout(layout or TensorLayout.NHWC) if len(shape) == 4 else None
        value = Value(self._graph, len(self._graph.values), shape, dtype, lifetime, layout)
        self._graph.values.append(value)
        if name:
            self._graph.names[value.id] = name
        return value

    def _infer(
        self, function: Callable[..., Any], operands: Operands, options: tuple[tuple[str, Any], ...], scaled: str | None
    ) -> list[ShapeDtypeStruct]:
        # The options go in as text because 1, 1.0 and True are equal, and only some of them are valid.
        key = function, *((x.shape, x.dtype) if x else None for x in operands.values()), repr(options)
        if key not in self._inferred:
            types = [_abstract(x, name == scaled) if x else None for name, x in operands.items()]
            self._inferred[key] = jax.tree.leaves(jax.eval_shape(lambda *xs: function(*xs, **dict(options)), *types))
        return self._inferred[key]

    def _check_quantized(self, operands: Mapping[str, Value], scaled: str | None) -> None:
        """The integers of quantised weights mean nothing without their scales, so nothing else may read them."""
        graph = self._graph
        for key, value in operands.items():
            if key != scaled and value in graph.quantized:
                raise ValueError(f"{key} holds quantised weights; read them with matmul or dequantize")
            if key == scaled:
                graph.check_scalable(key, value)


def check_name(name: object) -> None:
    if not isinstance(name, str | None):
        raise TypeError(f"a name must be a string, got {name!r}")


def _abstract(value: Value, scaled: bool) -> Any:
    if not scaled:
        return ShapeDtypeStruct(value.shape, value.dtype)
    return quant.quantize.eval_shape(ShapeDtypeStruct(value.shape, np.float32), value.dtype.name)


def _common_layout(operands: Mapping[str, Value], needed: TensorLayout | None) -> TensorLayout | None:
    for key, value in operands.items():
        needed = needed or value.layout
        if value.layout not in (None, needed):
            raise ValueError(f"{key} must have the layout {needed}, got {value.layout}; use layout_convert")
    return needed


def _static(name: str, option: Any) -> Any:
    """An option as a hashable Python value."""
    if isinstance(option, Value | jax.core.Tracer):
        raise TypeError(f"{name} must be known while the graph is built, got {option}")
    option = option.tolist() if isinstance(option, np.ndarray | np.generic | jax.Array) else option
    return tuple(_static(name, part) for part in option) if isinstance(option, list | tuple) else option
