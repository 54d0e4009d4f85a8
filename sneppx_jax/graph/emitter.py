"""How a node gets into a graph: all is checked first, so a mistake leaves the graph as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct
from jax.errors import InconclusiveDimensionOperation

from sneppx_jax import quant
from sneppx_jax._core.checks import check_choice
from sneppx_jax.graph import batch
from sneppx_jax.graph.ir import ComputeBackend, Graph, Lifetime, Node, NodeFunction, StaticOptions, Value
from sneppx_jax.ops import TensorLayout

Operands = Mapping[str, Value | None]

_SHAPE_OPTIONS = ("shape", "image_shape", "input_shape")


@contextlib.contextmanager
def error_context(op: str, operands: Mapping[str, object]) -> Iterator[None]:
    """Put the operation, its operands and their shapes in front of an error."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, InconclusiveDimensionOperation) as error:
        call = ", ".join(f"{name}={value}" for name, value in operands.items() if isinstance(value, Value))
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        is_undecided = isinstance(error, InconclusiveDimensionOperation)
        cause = "it would be valid for some batch sizes only" if is_undecided else error
        raise error_type(f"{op}({call}): {cause}") from None


class Emitter:
    """The base of `GraphBuilder`, which its groups of operations share."""

    def __init__(self, graph: Graph | None = None) -> None:
        if not isinstance(graph, Graph | None):
            raise TypeError(f"graph must be a Graph to add to, or None for a new one; got {graph!r}")
        self._graph = graph or Graph()
        self._inferred_types: dict[Hashable, list[ShapeDtypeStruct]] = {}

    def _emit(self, function: NodeFunction, operands: Operands, **settings: Any) -> Value:
        """Add a node with one result. The settings are those of `_emit_all`."""
        (value,) = self._emit_all(function, operands, **settings)
        return value

    def _emit_all(
        self,
        function: NodeFunction,
        operands: Operands,
        *,
        op: str | None = None,
        backend: ComputeBackend = ComputeBackend.CPU,
        operand_layout: TensorLayout | None = None,
        result_layout: TensorLayout | None = None,
        name: str | None = None,
        lifetime: Lifetime = Lifetime.ACTIVATION,
        into: Value | None = None,
        optional: Collection[str] = (),
        quantized: str | None = None,
        **options: object,
    ) -> tuple[Value, ...]:
        """Add the node `function(*operands.values(), **options)`, with result types from `jax.eval_shape`.

        Args:
            op: What to call it, if not by the function's name.
            operand_layout: The layout that operands of four axes must have; by default any, if they agree.
            result_layout: The layout of results of four axes; by default that of the operands.
            into: A declared value that takes the result, in place of a new one.
            optional: The operands that may be None.
            quantized: The operand that stands for quantised weights.
        """
        graph = self._graph
        op = op or function.__name__
        with error_context(op, operands):
            check_choice(tuple(ComputeBackend), backend=backend)
            check_name(name)
            given = {}
            for role, value in operands.items():
                if value is not None or role not in optional:
                    given[role] = graph.check(role, value)
            self._check_quantized(given, quantized)
            layout = _common_layout(given, operand_layout)
            static_options = tuple((keyword, _as_static(keyword, option)) for keyword, option in options.items())
            result_types = self._infer_types(function, operands, static_options, quantized)

        # Nothing below can fail.
        if into is None:
            layout = result_layout or layout
            outputs = tuple(self._new_value(x.shape, x.dtype, lifetime, layout, name) for x in result_types)
        else:
            outputs = (into,)
        inputs = tuple(operands.values())
        node = Node(len(graph.nodes), op, function, inputs, static_options, outputs, ComputeBackend(backend))
        graph.nodes.append(node)
        for output in outputs:
            graph.producers[output] = node
        graph.read.update(given.values())
        if quantized is not None:
            graph.quantized.add(given[quantized])
        return outputs

    def _new_value(
        self, shape: tuple[int, ...], dtype: np.dtype, lifetime: Lifetime, layout: TensorLayout | None, name: str | None
    ) -> Value:
        graph = self._graph
        layout = TensorLayout(layout or TensorLayout.NHWC) if len(shape) == 4 else None
        value = Value(graph, len(graph.values), shape, dtype, lifetime, layout)
        graph.values.append(value)
        if name:
            graph.names[value.id] = name
        return value

    def _infer_types(
        self, function: NodeFunction, operands: Operands, options: StaticOptions, quantized: str | None
    ) -> list[ShapeDtypeStruct]:
        """The shape and dtype of each result. Tracing is slow, so each combination is traced once."""
        operand_types = tuple(None if value is None else (value.shape, value.dtype) for value in operands.values())
        # The options go in as text because 1, 1.0 and True are equal, and only some of them are valid.
        cache_key = (function, operand_types, repr(options))
        if cache_key not in self._inferred_types:
            arguments = [
                None if value is None else abstract_data(value, role == quantized) for role, value in operands.items()
            ]
            results = jax.eval_shape(lambda *arrays: function(*arrays, **dict(options)), *arguments)
            self._inferred_types[cache_key] = jax.tree.leaves(results)
        return self._inferred_types[cache_key]

    def _check_quantized(self, operands: Mapping[str, Value], quantized: str | None) -> None:
        """The integers of quantised weights mean nothing without their scales, so nothing else may read them."""
        for role, value in operands.items():
            if role == quantized:
                self._graph.check_scalable(role, value)
            elif value in self._graph.quantized:
                raise ValueError(f"{role} holds quantised weights; read them with matmul or dequantize")


def check_name(name: object) -> None:
    if not isinstance(name, str | None):
        raise TypeError(f"a name must be a string, got {name!r}")


def abstract_data(value: Value, is_quantized: bool) -> ShapeDtypeStruct | quant.QuantizedWeights:
    """What stands for a value's data while tracing."""
    if is_quantized:
        return quant.quantize.eval_shape(ShapeDtypeStruct(value.shape, np.float32), value.dtype.name)
    return ShapeDtypeStruct(value.shape, value.dtype)


def _common_layout(operands: Mapping[str, Value], required: TensorLayout | None) -> TensorLayout | None:
    """The one layout of all operands that have any. Unless one is `required`, the first of them sets it."""
    layout = required
    for role, value in operands.items():
        if layout is None:
            layout = value.layout
        elif value.layout not in (None, layout):
            raise ValueError(f"{role} must have the layout {layout}, got {value.layout}; use layout_convert")
    return layout


def _as_static(name: str, option: object) -> object:
    """An option as a hashable Python value."""
    if isinstance(option, Value | jax.core.Tracer):
        raise TypeError(f"{name} must be known while the graph is built, got {option}")
    if batch.is_symbolic(option):
        batch.factor_of(option)  # A run can fill in nothing but a multiple.
    if isinstance(option, np.ndarray | np.generic | jax.Array):
        option = option.tolist()
    if isinstance(option, list | tuple):
        entries = batch.none_as_batch(option) if name in _SHAPE_OPTIONS else option
        return tuple(_as_static(name, entry) for entry in entries)
    return option
