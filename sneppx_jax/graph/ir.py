"""What a graph is made of: values, and the nodes that compute them.

Args:
    value: A value of this graph.
"""

from __future__ import annotations

import enum
import functools
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sneppx_jax import quant, tensor
from sneppx_jax.graph import display
from sneppx_jax.graph.batch import BatchAxis, first_batch_axis, mentions_batch
from sneppx_jax.ops import TensorLayout


class Precision(enum.Enum):
    """Cactus's names for four element types. One is accepted wherever a dtype is."""

    INT8 = "int8"
    FP16 = "float16"
    FP32 = "float32"
    INT4 = "int4"


class ComputeBackend(enum.StrEnum):
    """Where a node's matrix products run: on JAX's own device, whatever it is, or on the emulated photonic chip."""

    CPU = "cpu"
    NPU = "npu"


class Lifetime(enum.StrEnum):
    """How long an executor keeps a value. The last two end at a soft reset."""

    PARAMETER = "parameter"
    GRADIENT = "gradient"
    OPTIMIZER_STATE = "optimizer_state"
    INPUT = "input"
    ACTIVATION = "activation"
    SCRATCH = "scratch"

    @property
    def persists(self) -> bool:
        return self not in (Lifetime.ACTIVATION, Lifetime.SCRATCH)


ElementType = DTypeLike | Precision

BITS = {np.dtype(jnp.int8): 8, np.dtype(jnp.int4): 4}
"""The dtypes that may stand for quantised weights."""

NodeFunction = Callable[..., Array | tuple[Array, ...]]
StaticOptions = tuple[tuple[str, object], ...]
"""Keyword arguments that are fixed when a node is added, as hashable pairs of a name and a value."""

MAX_NODES_DRAWN = 300
"""A notebook draws only the start of a longer graph. The table and `to_dot` have every node."""

_LEAF_COLORS = {Lifetime.INPUT: "#d6eaf8", Lifetime.PARAMETER: "#fdebd0"}
_NODE_COLORS = {ComputeBackend.CPU: "#f2f3f4", ComputeBackend.NPU: "#e8daef"}


def as_dtype(dtype: ElementType) -> np.dtype:
    return tensor.as_dtype(dtype.value if isinstance(dtype, Precision) else dtype)


def _listed(names: Iterable[str]) -> str:
    """For an error. A large graph's list is cut short."""
    return textwrap.shorten(repr(list(names)), width=400, placeholder=" ...]")


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """The id of one tensor in one graph, with all that is known of it before a run.

    Attributes:
        graph: The graph that it belongs to.
        id: Its place in `graph.values`.
        dtype: The element type.
        lifetime: What kind of data it is, which decides how long an executor keeps it.
    """

    graph: "Graph"
    id: int
    shape: tuple[int, ...]  # A size may depend on `BATCH`.
    dtype: np.dtype
    lifetime: Lifetime
    layout: TensorLayout | None  # None unless there are four axes.

    @property
    def name(self) -> str:
        return self.graph.names.get(self.id, f"%{self.id}")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def batch_axis(self) -> BatchAxis | None:
        """The axis of a leaf whose data shows the batch size, or None if its shape is fixed."""
        return first_batch_axis(self.shape)

    @property
    def type(self) -> str:
        """The dtype and the shape, as text."""
        layout = " NCHW" if self.layout is TensorLayout.NCHW else ""
        return f"{self.dtype}{list(self.shape)}{layout}"

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


class Node(NamedTuple):
    """`outputs = function(*inputs, **options)`."""

    number: int
    op: str
    function: NodeFunction
    inputs: tuple[Value | None, ...]
    options: StaticOptions
    outputs: tuple[Value, ...]
    backend: ComputeBackend

    @property
    def operands(self) -> list[Value]:
        """The inputs, without those that are left out."""
        return [value for value in self.inputs if value is not None]

    @property
    def is_dropout(self) -> bool:
        """Whether it takes a random key in training."""
        return self.op == "dropout"

    @property
    def keywords(self) -> list[str]:
        """`name=value` for each option that is set."""
        return [f"{name}={option}" for name, option in self.options if option is not None and option is not False]

    def __str__(self) -> str:
        arguments = [value.name for value in self.operands] + self.keywords
        place = " on the NPU" if self.backend is ComputeBackend.NPU else ""
        return f"{self.op}({', '.join(arguments)}){place}"


@dataclass(eq=False, repr=False)
class Graph:
    """Values and nodes in the order of their making, which is an order to compute them in.

    A value that no node produces is a leaf: its data comes from outside, under its name.

    Attributes:
        values: All values, by id.
        nodes: All nodes.
        names: The name or label of each value that has one, by id.
        leaves: The leaves, by name.
        producers: The node that computes each other value.
        constants: The data of each constant.
    """

    values: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    leaves: dict[str, Value] = field(default_factory=dict)
    producers: dict[Value, Node] = field(default_factory=dict)
    constants: dict[Value, Array] = field(default_factory=dict)
    read: set[Value] = field(default_factory=set)  # The values that some node has as an operand.
    quantized: set[Value] = field(default_factory=set)  # Integer leaves that stand for scaled weights.
    buffers: dict[Value, Value] = field(default_factory=dict)  # The latest sum in each leaf that accumulates.
    owners: dict[Value, Value] = field(default_factory=dict)  # The leaf that each such sum belongs to.
    weights: dict[str, Array | quant.QuantizedWeights] = field(default_factory=dict)  # A file's data, by leaf's name.

    def check(self, name: str, value: object) -> Value:
        """Require one of this graph's values.

        Args:
            name: The argument's name in an error.
        """
        if not isinstance(value, Value):
            raise TypeError(f"{name} must be a Value from this graph's builder, got a {type(value).__name__}")
        if value.graph is not self:
            raise ValueError(f"{name} ({value}) belongs to another graph")
        return value

    def leaf(self, name: str) -> Value:
        """The leaf with this name.

        Args:
            name: The name that it was declared with.
        """
        if name not in self.leaves:
            raise ValueError(f"no leaf is called {name!r}; the graph has {_listed(self.leaves)}")
        return self.leaves[name]

    def named(self, name: str) -> Value:
        """The leaf with this name, or else the one computed value with this label.

        Args:
            name: A leaf's name or a label.
        """
        if name in self.leaves:
            return self.leaves[name]
        found = [self.values[value_id] for value_id, label in self.names.items() if label == name]
        if not found:
            raise ValueError(f"no leaf or label is called {name!r}; the graph has {_listed(self.names.values())}")
        if len(found) > 1:
            ids = [value.id for value in found]
            raise ValueError(f"the values {ids} all have the label {name!r}; give each its own")
        return found[0]

    def resolve(self, role: str, value: Value | str) -> Value:
        """One of this graph's values, which may be given by its name or label.

        Args:
            role: The argument's name in an error.
        """
        return self.named(value) if isinstance(value, str) else self.check(role, value)

    def is_leaf(self, value: Value) -> bool:
        """Whether `value` takes its data from outside, and so is neither computed nor constant."""
        return self.leaves.get(value.name) is value

    def check_scalable(self, name: str, value: Value) -> None:
        """Require a value that stands for quantised weights, or may come to.

        Args:
            name: The argument's name in an error.
        """
        if value.dtype not in BITS or value.ndim != 2 or mentions_batch(value.shape):
            raise TypeError(f"{name} must be an INT8 or INT4 matrix of a fixed shape to take scales, got {value}")
        is_unread_leaf = self.is_leaf(value) and value not in self.read
        if value not in self.quantized and not is_unread_leaf:
            raise ValueError(f"{name} can take scales only as a leaf that nothing reads as plain integers")

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language, with a box for each node, leaf and constant."""
        return display.to_dot(self._boxes(self.nodes))

    def __repr__(self) -> str:
        """A table with one row for each value."""
        rows = [("id", "name", "type", "lifetime", "source")]
        for value in self.values:
            rows.append((str(value.id), value.name, value.type, value.lifetime, self._source(value)))
        return display.table(rows)

    def _repr_svg_(self) -> str | None:
        """The drawing for a notebook. Without Graphviz this is None, and the notebook shows the table."""
        hidden = len(self.nodes) - MAX_NODES_DRAWN
        caption = f"and {hidden} more nodes" if hidden > 0 else ""
        return display.to_svg(display.to_dot(self._boxes(self.nodes[:MAX_NODES_DRAWN], MAX_NODES_DRAWN), caption))

    def _source(self, value: Value) -> str:
        """Where a value comes from, in words."""
        node = self.producers.get(value)
        if node is None:
            return "constant" if value in self.constants else "given"
        if len(node.outputs) == 1:
            return str(node)
        return f"{node}[{node.outputs.index(value)}]"

    def _boxes(self, nodes: list[Node], max_unread: int | None = None) -> Iterator[display.Box]:
        """Boxes for these nodes, for the leaves and constants that they read, and for some that no node reads."""
        operands = dict.fromkeys(value for node in nodes for value in node.operands)
        unread = [value for value in self.values if value not in self.read and value not in self.producers]
        for value in [*operands, *unread[:max_unread]]:
            if value not in self.producers:
                tooltip = f"{value.lifetime}, {self._source(value)}"
                color = _LEAF_COLORS.get(value.lifetime, "white")
                yield display.Box(value.id, [value.name, value.type], tooltip, color, sources=[])
        for node in nodes:
            first = node.outputs[0]
            lines = [f"{first.name} = {node.op}", first.type]
            sources = [self._box_id(value) for value in node.operands]
            tooltip = ", ".join([first.lifetime, node.backend, *node.keywords])
            yield display.Box(first.id, lines, tooltip, _NODE_COLORS[node.backend], sources)

    def _box_id(self, value: Value) -> int:
        """All outputs of a node share the box of the first."""
        node = self.producers.get(value)
        return value.id if node is None else node.outputs[0].id
