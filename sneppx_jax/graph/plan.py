"""From a graph to a JAX function. Graphs of the same structure share one, and so its compiled code."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
from jax import Array

import sneppx_jax as sx
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import subkey
from sneppx_jax.graph.ir import ComputeBackend, Graph, Node, NodeFunction, StaticOptions, Value
from sneppx_jax.graph.leaves import Data

if TYPE_CHECKING:
    from sneppx_jax.photonic import Device

Function = Callable[[Sequence[Data], Array | None], list[Array]]
"""From the data of a plan's sources, and the key of the NPU's noise, to the data of its outputs."""


class Step(NamedTuple):
    """A node without its graph, so that equal nodes of different graphs compare equal.

    Steps work on one list of data, which starts with the sources and to which each appends its results.
    """

    function: NodeFunction
    inputs: tuple[int | None, ...]  # Indices into that list. None is an operand that is left out.
    options: StaticOptions
    noise_stream: int | None  # Folded into the key for a node on the NPU, and None for any other.


class Plan(NamedTuple):
    """Some nodes of a graph, as one function."""

    sources: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    function: Function


def make_plan(graph: Graph, outputs: Iterable[Value], device: "Device | None", known: Container[Value] = ()) -> Plan:
    """The part of a graph that computes `outputs` from its leaves and from the `known` values."""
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
    return plan_for_nodes(sources, nodes, outputs, device)


def plan_for_nodes(sources: list[Value], nodes: list[Node], outputs: list[Value], device: "Device | None") -> Plan:
    """The plan that runs exactly these nodes, in this order."""
    results = [value for node in nodes for value in node.outputs]
    indices = {value: index for index, value in enumerate(sources + results)}
    steps = []
    for node in nodes:
        inputs = tuple(None if value is None else indices[value] for value in node.inputs)
        noise_stream = node.number if node.backend is ComputeBackend.NPU else None
        steps.append(Step(node.function, inputs, node.options, noise_stream))
    output_indices = tuple(indices[value] for value in outputs)
    # A device may hold arrays, which cannot be part of a cache's key.
    jit_steps = _jit_steps_cached if device is None else _jit_steps
    return Plan(sources, nodes, outputs, jit_steps(tuple(steps), output_indices, device))


def check_device(device: object) -> None:
    if device is not None and not isinstance(device, sx.photonic.Device):
        raise TypeError(f"device must be a photonic.Device, or None for the noise-free one; got {device!r}")


def _jit_steps(steps: tuple[Step, ...], output_indices: tuple[int, ...], device: "Device | None") -> Function:
    @one_call()
    def graph(sources: Sequence[Data], key: Array | None) -> list[Array]:
        data: list = list(sources)
        for step in steps:
            function: NodeFunction = functools.partial(step.function, **dict(step.options))
            if step.noise_stream is not None:
                offloaded = sx.photonic.offload(function, device or sx.photonic.IDEAL)
                function = functools.partial(offloaded, key=subkey(key, step.noise_stream))
            operands = [None if index is None else data[index] for index in step.inputs]
            data += jax.tree.leaves(function(*operands))
        return [data[index] for index in output_indices]

    return graph


_jit_steps_cached = functools.lru_cache(maxsize=256)(_jit_steps)
