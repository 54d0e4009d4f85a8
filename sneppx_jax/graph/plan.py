"""From a graph to a JAX function. Graphs of the same structure share one, and so its compiled code."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax import Array

import sneppx_jax as sx
from sneppx_jax._eager import one_call
from sneppx_jax._numerics import subkey
from sneppx_jax.graph.ir import ComputeBackend, Graph, Node, Value

if TYPE_CHECKING:
    from sneppx_jax.photonic import Device

Function = Callable[[Sequence[Any], Array | None], list[Array]]


class Step(NamedTuple):
    """A node without its graph. It appends its results to a list that starts with the sources."""

    function: Callable[..., Any]
    inputs: tuple[int | None, ...]  # Places in that list.
    options: tuple[tuple[str, Any], ...]
    stream: int | None  # For a node on the NPU, the number of its noise.


class Plan(NamedTuple):
    sources: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    function: Function  # From the sources' data and the key of the NPU's noise to the outputs' data.


def plan(graph: Graph, outputs: Iterable[Value], device: "Device | None", known: Container[Value] = ()) -> Plan:
    """The part of a graph that computes `outputs` from its leaves and from the `known` values."""
    outputs = list(outputs)
    needed, nodes = dict.fromkeys(outputs), []
    for node in reversed(graph.nodes):
        if any(value in needed and value not in known for value in node.outputs):
            nodes.append(node)
            needed.update(dict.fromkeys(filter(None, node.inputs)))
    computed = {value for node in nodes for value in node.outputs}
    return plan_of([value for value in needed if value not in computed], nodes[::-1], outputs, device)


def plan_of(sources: list[Value], nodes: list[Node], outputs: list[Value], device: "Device | None") -> Plan:
    places = {value: place for place, value in enumerate([*sources, *(x for node in nodes for x in node.outputs)])}
    steps = tuple(
        Step(
            node.function,
            tuple(places[value] if value else None for value in node.inputs),
            node.options,
            node.number if node.backend is ComputeBackend.NPU else None,
        )
        for node in nodes
    )
    make = _shared if device is None else _jitted  # A device may hold arrays, and so cannot be a key.
    return Plan(sources, nodes, outputs, make(steps, tuple(places[value] for value in outputs), device))


def check_device(device: object) -> None:
    if device is not None and not isinstance(device, sx.photonic.Device):
        raise TypeError(f"device must be a photonic.Device, or None for the noise-free one; got {device!r}")


def _jitted(steps: tuple[Step, ...], outputs: tuple[int, ...], device: "Device | None") -> Function:
    @one_call()
    def graph(sources: Sequence[Any], key: Array | None) -> list[Array]:
        data = list(sources)
        for step in steps:
            function: Callable[..., Any] = functools.partial(step.function, **dict(step.options))
            if step.stream is not None:
                offloaded = sx.photonic.offload(function, device or sx.photonic.IDEAL)
                function = functools.partial(offloaded, key=subkey(key, step.stream))
            data += jax.tree.leaves(function(*(None if place is None else data[place] for place in step.inputs)))
        return [data[place] for place in outputs]

    return graph


_shared = functools.lru_cache(maxsize=256)(_jitted)
