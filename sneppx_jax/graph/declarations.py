"""The values that a graph starts from, and the operations on where values are kept.

Args:
    shape: The size of each axis. Except in a parameter, None stands for the batch size.
    name: The name under which the leaf gets its data. Each leaf needs its own.
    dtype: The element type: a `DType`, a `Precision`, a name or a NumPy type.
    layout: The order of four axes. By default NHWC.
    like: The value to copy properties from.
    debug_name: A name for errors, tables, drawings and profiles.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sneppx_jax import ops, tensor
from sneppx_jax._core.checks import check_choice, check_int32
from sneppx_jax.graph import batch
from sneppx_jax.graph.batch import BatchShape
from sneppx_jax.graph.emitter import Emitter, check_name, error_context
from sneppx_jax.graph.ir import ElementType, Lifetime, Precision, Value, as_dtype
from sneppx_jax.ops import TensorLayout
from sneppx_jax.tensor import DType, Shape

STATE_LIFETIMES = (Lifetime.PARAMETER, Lifetime.GRADIENT, Lifetime.OPTIMIZER_STATE)
"""The lifetimes of the leaves that `accumulate` changes."""


class Declarations(Emitter):
    def input(
        self,
        shape: BatchShape,
        name: str | Precision | None = None,
        dtype: ElementType = DType.FLOAT32,
        *,
        precision: Precision | None = None,
        layout: TensorLayout | None = None,
    ) -> Value:
        """A leaf that is given anew for each step. As in Cactus, a precision may take the place of the name.

        Args:
            precision: Cactus's name for `dtype`.
        """
        if isinstance(name, Precision | DType):
            return self._declare("input", shape, dtype=name, lifetime=Lifetime.INPUT, layout=layout, name=None)
        return self._declare("input", shape, precision or dtype, Lifetime.INPUT, layout, name)

    def parameter(
        self,
        shape: Shape,
        name: str | None = None,
        dtype: ElementType = DType.FLOAT32,
        *,
        layout: TensorLayout | None = None,
    ) -> Value:
        """A leaf that is learned, or loaded as weights."""
        return self._declare("parameter", shape, dtype, Lifetime.PARAMETER, layout, name)

    def like(self, like: Value, debug_name: str | None = None) -> Value:
        """A leaf with the shape, dtype, layout and lifetime of `like`, which `cast_into` may later compute."""
        with error_context("like", {"like": like}):
            self._graph.check("like", like)
        return self.declare_like(like, like.shape, like.dtype, like.lifetime, debug_name)

    def declare_like(
        self, like: Value, shape: BatchShape, dtype: ElementType, lifetime: Lifetime, debug_name: str | None = None
    ) -> Value:
        """A leaf with the layout of `like`. If another leaf has the name, this one's gets its id as a suffix.

        Args:
            lifetime: Decides whether `soft_reset` drops the leaf, and whether `accumulate` changes it.
        """
        with error_context("declare_like", {"like": like}):
            self._graph.check("like", like)
            layout = like.layout if len(batch.as_shape(shape)) == 4 else None
            check_choice(tuple(Lifetime), lifetime=lifetime)
            check_name(debug_name)
        name = debug_name
        if name in self._graph.leaves:
            name = f"{name}%{len(self._graph.values)}"
        return self._declare("declare_like", shape, dtype, Lifetime(lifetime), layout, name)

    def constant(self, data: ArrayLike, dtype: ElementType | None = None) -> Value:
        """A copy of `data`. An executor passes it as an argument, so other numbers need no new compilation.

        Args:
            data: An array or a number, which is not traced.
        """
        with error_context("constant", {}), jax.ensure_compile_time_eval():
            if isinstance(data, jax.core.Tracer):
                raise TypeError("data is traced; declare an input for it")
            given = jnp.array(check_int32("data", data))
            dtype = given.dtype if dtype is None else as_dtype(dtype)
            array = tensor.from_buffer(data, given.shape, dtype)
        value = self._new_value(array.shape, array.dtype, Lifetime.INPUT, layout=None, name=None)
        self._graph.constants[value] = array
        return value

    def zeros(self, shape: BatchShape, dtype: ElementType = DType.FLOAT32) -> Value:
        """A tensor of zeros."""
        return self._emit(ops.zeros, {}, shape=shape, dtype=_resolve_dtype("zeros", dtype))

    def zeros_like(self, like: Value, shape: BatchShape | None = None, dtype: ElementType = DType.FLOAT32) -> Value:
        """Zeros with the layout of `like`, and by default its shape."""
        with error_context("zeros_like", {"like": like}):
            layout = self._graph.check("like", like).layout
        shape = like.shape if shape is None else shape
        return self._emit(ops.zeros, {}, result_layout=layout, shape=shape, dtype=_resolve_dtype("zeros_like", dtype))

    def cast(self, x: Value, dtype: ElementType, debug_name: str | None = None) -> Value:
        """`x` rounded from one real floating type to another.

        Args:
            x: A value of floats.
        """
        return self._emit(ops.cast, {"x": x}, name=debug_name, dtype=_resolve_dtype("cast", dtype))

    def cast_into(self, source: Value, destination: Value) -> None:
        """Compute `destination`, a leaf that nothing has read yet, as a cast of `source`.

        Args:
            source: The value to cast.
            destination: A leaf of the same shape.
        """
        graph = self._graph
        with error_context("cast_into", {"source": source, "destination": destination}):
            graph.check("source", source)
            graph.check("destination", destination)
            if source.shape != destination.shape:
                raise ValueError("source and destination must have the same shape")
            if not graph.is_leaf(destination):
                raise ValueError("destination already has a producer; declare a new one with like or declare_like")
            if destination in graph.read or destination is source:
                raise ValueError("destination has been read already; write it before the nodes that read it")
        self._emit(
            ops.cast,
            {"source": source},
            op="cast_into",
            operand_layout=destination.layout,
            into=destination,
            dtype=destination.dtype,
        )
        del graph.leaves[destination.name]
        graph.weights.pop(destination.name, None)

    def accumulate(self, acc: Value, delta: Value) -> Value:
        """`acc + delta`. If `acc` is a parameter, gradient or optimizer state, an executor keeps the sum in it.

        Args:
            acc: A leaf, or the latest sum in it.
            delta: What to add.
        """
        graph = self._graph
        operands = {"acc": acc, "delta": delta}
        with error_context("accumulate", operands):
            graph.check("acc", acc)
            buffer = graph.owners.get(acc, acc)  # `acc` is a leaf, or an earlier sum that belongs to one.
            is_state = buffer.lifetime in STATE_LIFETIMES and buffer not in graph.producers
            latest_sum = graph.buffers.get(buffer, buffer)
            if is_state and latest_sum is not acc:
                raise ValueError(f"acc has been added to already; go on from that sum, {latest_sum.name}")
        lifetime = acc.lifetime if is_state else Lifetime.ACTIVATION
        total = self._emit(ops.add, operands, op="accumulate", lifetime=lifetime)
        if is_state:
            graph.buffers[buffer] = total
            graph.owners[total] = buffer
        return total

    def label(self, value: Value, debug_name: str) -> Value:
        """Name a computed value for errors, tables, drawings and profiles, and return it.

        Args:
            value: The result of a node.
        """
        with error_context("label", {"value": value}):
            check_name(debug_name)
            self._graph.check("value", value)
            if value not in self._graph.producers or not debug_name:
                raise ValueError("only a computed value can be named anew, and the name must not be empty")
        self._graph.names[value.id] = debug_name
        return value

    def _declare(
        self,
        op: str,
        shape: BatchShape,
        dtype: ElementType,
        lifetime: Lifetime,
        layout: TensorLayout | None,
        name: str | None,
    ) -> Value:
        graph = self._graph
        with error_context(op, {}):
            shape = batch.as_shape(shape)
            if lifetime is Lifetime.PARAMETER and batch.mentions_batch(shape):
                raise ValueError(f"a parameter's shape cannot depend on the batch size, got {list(shape)}")
            dtype = as_dtype(dtype)
            check_name(name)
            if isinstance(name, DType):
                raise TypeError(f"the name comes before the dtype; pass dtype={name!r}")
            layouts = (None, *TensorLayout) if len(shape) == 4 else (None,)
            check_choice(layouts, layout=layout)
            name = name or f"%{len(graph.values)}"
            if name in graph.leaves:
                raise ValueError(f"the name {name!r} belongs to {graph.leaves[name]}; each leaf needs its own")
        graph.leaves[name] = self._new_value(shape, dtype, lifetime, layout, name)
        return graph.leaves[name]


def _resolve_dtype(op: str, dtype: ElementType) -> ElementType:
    with error_context(op, {}):
        return as_dtype(dtype)
