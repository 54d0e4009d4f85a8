"""Run a graph on the data that it has been given, as one compiled function."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from sneppx_jax import quant
from sneppx_jax.graph.builder import GraphBuilder
from sneppx_jax.graph.emitter import error_context
from sneppx_jax.graph.ir import Graph, Value
from sneppx_jax.graph.leaves import Data
from sneppx_jax.graph.memory import Memory
from sneppx_jax.graph.plan import Mode, Plan, check_device, make_plan
from sneppx_jax.graph.profile import profile

if TYPE_CHECKING:
    from sneppx_jax.photonic import Device


class Run(NamedTuple):
    """What the last `execute` read and computed."""

    plan: Plan
    sources: list[Data]
    key: Array | None
    mode: Mode
    results: dict[Value, Array]


class Executor(Memory):
    """Holds data for a graph's leaves, and computes the rest. The graph may go on growing.

    Args:
        graph: A builder or its graph. If it was loaded from a file, its leaves start with the file's data.
        outputs: Compute and keep only these values, or the values with these labels. By default any value can be read.
        device: The chip for nodes with `backend=NPU`, by default the noise-free one.

    >>> g = GraphBuilder()
    >>> x = g.input((2,))
    >>> y = g.scalar_add(x, 1.0)
    >>> executor = Executor(g)
    >>> executor.set_input(x, [1, 2])
    >>> executor.execute()
    >>> executor.get_output(y).tolist()
    [2.0, 3.0]
    """

    def __init__(
        self,
        graph: GraphBuilder | Graph,
        outputs: Iterable[Value | str] | None = None,
        *,
        device: Device | None = None,
    ) -> None:
        super().__init__(graph)
        check_device(device)
        if isinstance(outputs, Value | str):
            outputs = [outputs]
        self._outputs = None if outputs is None else [self._graph.resolve("outputs", value) for value in outputs]
        self._device = device
        self._plan: Plan | None = None
        self._plan_version: tuple[int, frozenset[Value]] | None = None
        self._run: Run | None = None
        self._persistent: dict[Value, Array] = {}  # The results that outlive a soft reset.

    def execute(self, profile_file: Path | str = "", *, key: Array | None = None, training: bool | None = None) -> None:
        """Compute the graph and wait for it. The data of the inputs sets the batch size.

        Args:
            profile_file: Also run each node by itself, and write a table of their times there.
            key: Draws the masks of dropout and the NPU's noise.
            training: Whether dropout is on. By default it is if there is a key.
        """
        plan = self._current_plan()
        sources = self._gather(plan.sources)
        mode = plan.mode(sources, key, training)
        if profile_file:
            Path(profile_file).write_text(profile(plan, sources, self._device, key, mode), encoding="utf-8")
        results = plan.function(sources, key, mode)
        for result in results:  # Wait, because the caller may next write to an external buffer.
            result.block_until_ready()
        self._run = Run(plan, sources, key, mode, dict(zip(plan.outputs, results, strict=True)))
        for buffer, total in self._graph.buffers.items():
            self._store(buffer, self._run.results[total])

    def get_output(self, node_id: Value | str) -> Array:
        """A value as the last `execute` computed it, or the present data of a leaf. Later calls never change it.

        Quantised weights come back as the floats that they stand for.

        Args:
            node_id: A value, its label, or the name of a leaf.
        """
        run = self._run
        if run and isinstance(node_id, Value) and node_id in run.results:
            return run.results[node_id]
        with error_context("get_output", {}):
            value = self._graph.resolve("node_id", node_id)
            if run and value in run.results:
                return run.results[value]
            if value in self._persistent:
                return self._persistent[value]
            if value in self._graph.producers:
                return self._recompute(value)
            (data,) = self._gather([value])
            if isinstance(data, quant.QuantizedWeights):
                return data.dequantize()
            if value in self._external or value in self._mapped:
                return jnp.array(data).block_until_ready()  # A copy, since that memory may change.
            return cast(Array, data)

    def soft_reset(self) -> None:
        """Drop activations and scratch. Parameters, gradients, optimizer state, inputs and compiled code stay."""
        if self._run:
            self._persistent = {value: data for value, data in self._run.results.items() if value.lifetime.persists}
        self._run = None
        for leaf in list(self._given):
            if not leaf.lifetime.persists:
                self._drop(leaf)

    def hard_reset(self) -> None:
        """Drop all data, scales, mappings and external buffers. The graph stays, and can be given new ones."""
        self._run = None
        for held in (self._given, self._scales, self._prepared, self._external, self._mapped, self._persistent):
            held.clear()

    def _current_plan(self) -> Plan:
        """The plan of `execute`, made anew if the graph has grown or other leaves are external."""
        version = (len(self._graph.nodes), frozenset(self._external))
        if self._plan is None or version != self._plan_version:
            self._plan = make_plan(self._graph, self._values_to_store(), self._device)
            self._plan_version = version
        return self._plan

    def _values_to_store(self) -> list[Value]:
        """What `execute` stores. XLA may fuse the rest away, and `get_output` computes it again on demand."""
        graph = self._graph
        stored = [value for value in graph.producers if value.lifetime.persists]
        if self._outputs is not None:
            computed_outputs = [value for value in self._outputs if value in graph.producers]
            return list(dict.fromkeys(computed_outputs + stored))
        for node in graph.nodes:
            is_final = graph.read.isdisjoint(node.outputs)
            # Such a node could not be computed again, because the buffer may have changed by then.
            reads_external_buffer = not self._external.isdisjoint(node.inputs)
            if is_final or reads_external_buffer:
                stored += node.outputs
        return list(dict.fromkeys(stored))

    def _recompute(self, value: Value) -> Array:
        """A value that the last run did not store, from those that it read or stored."""
        run = self._run
        if run is None:
            raise ValueError(f"{value} has no data before execute, or after a reset; call execute")
        if self._outputs is not None:
            raise ValueError(f"{value} is not among this executor's outputs, {self._outputs}")
        last_executed = max((node.number for node in run.plan.nodes), default=-1)
        if self._graph.producers[value].number > last_executed:
            raise ValueError(f"{value} was added after the last execute; call execute again")
        self._check_files()

        known = dict(zip(run.plan.sources, run.sources, strict=True))
        known.update(run.results)
        plan = make_plan(self._graph, [value], self._device, known)
        (result,) = plan.function([known[source] for source in plan.sources], run.key, run.mode)
        run.results[value] = result
        return result
