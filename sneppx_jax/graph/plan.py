"""From a graph to a JAX function. Graphs of the same structure share one, and so its compiled code."""

import functools
import zlib
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
from jax import Array

import sneppx_jax as sx
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import subkey
from sneppx_jax.graph.batch import BatchAxis, mentions_batch, with_batch_size
from sneppx_jax.graph.ir import ComputeBackend, Graph, Node, NodeFunction, StaticOptions, Value
from sneppx_jax.graph.leaves import Data

if TYPE_CHECKING:
    from sneppx_jax.photonic import Device


class Mode(NamedTuple):
    """What a run sets besides its data. Each mode compiles once."""

    batch_size: int | None  # None if every shape is fixed.
    has_dropout: bool


Function = Callable[[Sequence[Data], Array | None, Mode], list[Array]]
"""From the data of a plan's sources, and the key of its noise and dropout, to the data of its outputs."""


class Step(NamedTuple):
    """A node without its graph, so that equal nodes of different graphs compare equal.

    Steps work on one list of data, which starts with the sources and to which each appends its results.
    """

    function: NodeFunction
    inputs: tuple[int | None, ...]  # Indices into that list. None is an operand that is left out.
    options: StaticOptions
    noise_stream: int | None  # Folded into the key for a node on the NPU, and None for any other.
    dropout_stream: int | None  # Likewise for dropout.
    cells: int | None  # Which of the NPU's cells hold the node's weights.


@dataclass(frozen=True)
class Plan:
    """Some nodes of a graph, as one function."""

    sources: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    function: Function

    def mode(self, data: Sequence[Data], key: Array | None, training: bool | None) -> Mode:
        """The mode of a run on this data for the sources."""
        batch_size = self._batch_size(data) if self._batch_axes else None
        return Mode(batch_size, self._has_dropout and self._is_training(key, training))

    @functools.cached_property
    def _batch_axes(self) -> dict[int, BatchAxis]:
        """By the index of each source that has one."""
        return {index: leaf.batch_axis for index, leaf in enumerate(self.sources) if leaf.batch_axis is not None}

    @functools.cached_property
    def _has_dropout(self) -> bool:
        return any(node.is_dropout for node in self.nodes)

    @functools.cached_property
    def _has_npu_nodes(self) -> bool:
        return any(node.backend is ComputeBackend.NPU for node in self.nodes)

    def _batch_size(self, data: Sequence[Data]) -> int:
        sizes = {index: data[index].shape[axis] // factor for index, (axis, factor) in self._batch_axes.items()}
        distinct = set(sizes.values())
        if len(distinct) > 1:
            given = ", ".join(sorted(f"{self.sources[index].name} has {size}" for index, size in sizes.items()))
            raise ValueError(f"a run has one batch size, but {given}")
        return distinct.pop()

    def _is_training(self, key: Array | None, training: bool | None) -> bool:
        if key is None:
            if training:
                raise ValueError("dropout needs a random key for training; pass key=")
            return False
        if training is None and self._has_npu_nodes:
            raise ValueError(
                "the key may be meant for dropout or only for the NPU's noise; pass training=True or False"
            )
        return training is None or bool(training)


def make_plan(graph: Graph, outputs: Iterable[Value], device: "Device | None", known: Container[Value] = ()) -> Plan:
    """The part of a graph that computes `outputs` from its leaves, or from the values that a run has left `known`."""
    outputs = list(outputs)
    needed = dict.fromkeys(outputs)  # A set that keeps its order.
    nodes = []
    for node in reversed(graph.nodes):
        if any(value in needed and value not in known for value in node.outputs):
            nodes.append(node)
            needed.update(dict.fromkeys(node.operands))
    nodes.reverse()
    computed = {value for node in nodes for value in node.outputs}
    sources = [value for value in needed if value not in computed]
    if not known and _lacks_batch_size(sources, nodes):
        sources.append(_first_batched_leaf(graph))
    return plan_for_nodes(sources, nodes, outputs, device)


def _lacks_batch_size(sources: list[Value], nodes: list[Node]) -> bool:
    """Whether a node such as `zeros` needs a batch size that no source shows."""
    return not any(leaf.batch_axis for leaf in sources) and any(mentions_batch(node.options) for node in nodes)


def _first_batched_leaf(graph: Graph) -> Value:
    for leaf in graph.leaves.values():
        if leaf.batch_axis is not None:
            return leaf
    raise ValueError("the graph uses BATCH, but has no input with a batch axis to give its size")


def plan_for_nodes(sources: list[Value], nodes: list[Node], outputs: list[Value], device: "Device | None") -> Plan:
    """The plan that runs exactly these nodes, in this order."""
    results = [value for node in nodes for value in node.outputs]
    indices = {value: index for index, value in enumerate(sources + results)}
    steps = []
    for node in nodes:
        inputs = tuple(None if value is None else indices[value] for value in node.inputs)
        noise_stream = node.number if node.backend is ComputeBackend.NPU else None
        dropout_stream = node.number if node.is_dropout else None
        cells = _cells_of(node) if node.backend is ComputeBackend.NPU else None
        steps.append(Step(node.function, inputs, node.options, noise_stream, dropout_stream, cells))
    output_indices = tuple(indices[value] for value in outputs)
    # A device may hold arrays, which cannot be part of a cache's key.
    jit_steps = _jit_steps_cached if device is None else _jit_steps
    return Plan(sources, nodes, outputs, jit_steps(tuple(steps), output_indices, device))


def _cells_of(node: Node) -> int:
    """A number from the name of the second operand, so that weights meet the same errors in every node and graph."""
    weights = node.operands[:2][-1]
    return zlib.crc32(weights.name.encode()) >> 1  # It must fit an int32.


def check_device(device: object) -> None:
    if device is not None and not isinstance(device, sx.photonic.Device):
        raise TypeError(f"device must be a photonic.Device, or None for the noise-free one; got {device!r}")


def _jit_steps(steps: tuple[Step, ...], output_indices: tuple[int, ...], device: "Device | None") -> Function:
    @one_call("mode")
    def graph(sources: Sequence[Data], key: Array | None, mode: Mode) -> list[Array]:
        data: list = list(sources)
        for step in steps:
            operands = [None if index is None else data[index] for index in step.inputs]
            data += jax.tree.leaves(_bind(step, device, key, mode)(*operands))
        return [data[index] for index in output_indices]

    return graph


_jit_steps_cached = functools.lru_cache(maxsize=256)(_jit_steps)


def _bind(step: Step, device: "Device | None", key: Array | None, mode: Mode) -> NodeFunction:
    """A step as a function of its operands alone."""
    options = dict(with_batch_size(step.options, mode.batch_size))
    if step.dropout_stream is not None and mode.has_dropout:
        options["key"] = subkey(key, step.dropout_stream)
    function = functools.partial(step.function, **options)
    if step.noise_stream is None or step.cells is None:
        return function
    device = device or sx.photonic.IDEAL
    offloaded = sx.photonic.offload(function, device.replace(layer=device.layer ^ step.cells))
    return functools.partial(offloaded, key=subkey(key, step.noise_stream))
