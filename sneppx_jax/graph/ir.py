"""What a graph is made of: values, and the nodes that compute them."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sneppx_jax import tensor
from sneppx_jax.graph import display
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


def as_dtype(dtype: ElementType) -> np.dtype:
    return tensor.as_dtype(dtype.value if isinstance(dtype, Precision) else dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """The id of one tensor in one graph, with all that is known of it before a run."""

    graph: "Graph"
    id: int
    shape: tuple[int, ...]
    dtype: np.dtype
    lifetime: Lifetime
    layout: TensorLayout | None  # None unless there are four axes.

    @property
    def name(self) -> str:
        return self.graph.names.get(self.id, f"%{self.id}")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> str:
        return f"{self.dtype}{list(self.shape)}{' NCHW' * (self.layout is TensorLayout.NCHW)}"

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


class Node(NamedTuple):
    """`outputs = function(*inputs, **options)`."""

    number: int
    op: str
    function: Callable[..., Any]
    inputs: tuple[Value | None, ...]
    options: tuple[tuple[str, Any], ...]
    outputs: tuple[Value, ...]
    backend: ComputeBackend


@dataclass(eq=False, repr=False)
class Graph:
    """Values and nodes in the order of their making, which is an order to compute them in.

    A value that no node produces is a leaf: its data comes from outside, under its name.
    """

    values: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    leaves: dict[str, Value] = field(default_factory=dict)
    producers: dict[Value, Node] = field(default_factory=dict)
    constants: dict[Value, Array] = field(default_factory=dict)
    read: set[Value] = field(default_factory=set)
    quantized: set[Value] = field(default_factory=set)  # Integer leaves that stand for scaled weights.
    buffers: dict[Value, Value] = field(default_factory=dict)  # The latest sum in each leaf that accumulates.
    owners: dict[Value, Value] = field(default_factory=dict)  # The leaf that each such sum belongs to.

    def check(self, name: str, value: object) -> Value:
        """Require one of this graph's values."""
        if not isinstance(value, Value):
            raise TypeError(f"{name} must be a Value from this graph's builder, got a {type(value).__name__}")
        if value.graph is not self:
            raise ValueError(f"{name} ({value}) belongs to another graph")
        return value

    def check_scalable(self, name: str, value: Value) -> None:
        """Require a value that stands for quantised weights, or may come to."""
        if value.dtype not in BITS or value.ndim != 2:
            raise TypeError(f"{name} must be an INT8 or INT4 matrix to take scales, got {value}")
        if value not in self.quantized and (value in self.read or self.leaves.get(value.name) is not value):
            raise ValueError(f"{name} can take scales only as a leaf that nothing reads as plain integers")

    def __repr__(self) -> str:
        return display.table(self)

    def _repr_svg_(self) -> str:
        return display.drawing(self)
