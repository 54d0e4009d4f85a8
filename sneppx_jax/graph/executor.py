"""Run a graph on the data that it has been given, as one compiled function."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from sneppx_jax import quant
from sneppx_jax.graph.builder import GraphBuilder
from sneppx_jax.graph.emitter import blaming
from sneppx_jax.graph.ir import Graph, Value
from sneppx_jax.graph.memory import Leaf, Memory
from sneppx_jax.graph.plan import Plan, check_device, plan
from sneppx_jax.graph.profile import profile

if TYPE_CHECKING:
    from sneppx_jax.photonic import Device


class Run(NamedTuple):
    plan: Plan
    sources: list[Any]
    key: Array | None
    results: dict[Value, Array]


class Executor(Memory):
    """Holds data for a graph's leaves, and computes the rest. The graph may go on growing.

    Args:
        outputs: Compute and keep these values only. By default any value can be read.
        device: The chip for nodes with `backend=NPU`, by default the noise-free one.

    >>> g = GraphBuilder()
    >>> y = g.scalar_add(x := g.input((2,)), 1.0)
    >>> executor = Executor(g)
    >>> executor.set_input(x, [1, 2])
    >>> executor.execute()
    >>> executor.get_output(y).tolist()
    [2.0, 3.0]
    """

    def __init__(
        self, graph: GraphBuilder | Graph, outputs: Iterable[Value] | None = None, *, device: "Device | None" = None
    ) -> None:
        super().__init__(graph)
        check_device(device)
        outputs = [outputs] if isinstance(outputs, Value) else outputs
        self._outputs = None if outputs is None else [self._graph.check("outputs", x) for x in outputs]
        self._device = device
        self._plans: dict[tuple[int, frozenset[Value]], Plan] = {}
        self._run: Run | None = None
        self._lasting: dict[Value, Array] = {}  # The results that outlive a soft reset.

    def execute(self, profile_file: Path | str = "", *, key: Array | None = None) -> None:
        """Compute the graph and wait for it. `key` draws the NPU's noise.

        With a `profile_file`, each node is also run by itself, and a table of their times is written there.
        """
        part = self._plan()
        sources = self._gather(part.sources)
        if profile_file:
            Path(profile_file).write_text(profile(part, sources, self._device, key), encoding="utf-8")
        results = part.function(sources, key)
        for result in results:  # Afterwards the caller may write to an external buffer.
            result.block_until_ready()
        self._run = run = Run(part, sources, key, dict(zip(part.outputs, results, strict=True)))
        for buffer, total in self._graph.buffers.items():
            self._hold(buffer, run.results[total])

    def get_output(self, node_id: Leaf) -> Array:
        """A value as the last `execute` computed it, or the present data of a leaf. Later calls never change it.

        Quantised weights come back as the floats that they stand for.
        """
        graph, run = self._graph, self._run
        if run and isinstance(node_id, Value) and node_id in run.results:
            return run.results[node_id]
        with blaming("get_output", {}):
            value = self._leaf(node_id) if isinstance(node_id, str) else graph.check("node_id", node_id)
            if value in graph.producers:
                return self._lasting[value] if value in self._lasting else self._recompute(value)
            (data,) = self._gather([value])
            if isinstance(data, quant.QuantizedWeights):
                return data.dequantize()
            may_change = value in self._external or value in self._mapped
            return jnp.array(data).block_until_ready() if may_change else data

    def soft_reset(self) -> None:
        """Drop activations and scratch. Parameters, gradients, optimizer state, inputs and compiled code stay."""
        if self._run:
            self._lasting = {value: data for value, data in self._run.results.items() if value.lifetime.persists}
        self._run = None
        for leaf in [leaf for leaf in self._given if not leaf.lifetime.persists]:
            self._drop(leaf)

    def hard_reset(self) -> None:
        """Drop all data, scales, mappings and external buffers. The graph stays, and can be given new ones."""
        self._run = None
        for held in (self._given, self._scales, self._ready, self._external, self._mapped, self._lasting):
            held.clear()

    def _plan(self) -> Plan:
        version = len(self._graph.nodes), frozenset(self._external)
        if version not in self._plans:
            self._plans = {version: plan(self._graph, self._kept(), self._device)}
        return self._plans[version]

    def _kept(self) -> list[Value]:
        """What `execute` stores. XLA may fuse the rest away, and `get_output` computes it again on demand."""
        graph = self._graph
        kept = [value for value in graph.producers if value.lifetime.persists]
        if self._outputs is not None:
            return [value for value in dict.fromkeys(self._outputs + kept) if value in graph.producers]
        for node in graph.nodes:
            # An external buffer may have changed by then, so it must never be needed again.
            if graph.read.isdisjoint(node.outputs) or not self._external.isdisjoint(node.inputs):
                kept += node.outputs
        return list(dict.fromkeys(kept))

    def _recompute(self, value: Value) -> Array:
        if (run := self._run) is None:
            raise ValueError(f"{value} has no data before execute, or after a reset; call execute")
        if self._outputs is not None:
            raise ValueError(f"{value} is not among this executor's outputs, {self._outputs}")
        if self._graph.producers[value].number > max((node.number for node in run.plan.nodes), default=-1):
            raise ValueError(f"{value} was added after the last execute; call execute again")
        self._check_files()
        known = dict(zip(run.plan.sources, run.sources, strict=True)) | run.results
        part = plan(self._graph, [value], self._device, known)
        (run.results[value],) = part.function([known[source] for source in part.sources], run.key)
        return run.results[value]
