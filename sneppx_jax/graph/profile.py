"""The time of each node of a plan, run by itself."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
from jax import Array

from sneppx_jax.graph import display
from sneppx_jax.graph.leaves import Data
from sneppx_jax.graph.plan import Mode, Plan, plan_for_nodes

if TYPE_CHECKING:
    from sneppx_jax.photonic import Device

RUNS = 4
"""How often each node runs. The fastest run counts, which leaves out the one that compiles."""


def profile(plan: Plan, sources: Sequence[Data], device: "Device | None", key: Array | None, mode: Mode) -> str:
    """A table of text with a row for each node."""
    times = _time_nodes(plan, sources, device, key, mode)
    total = sum(times)
    rows = [("node", "operation", "backend", "microseconds", "share", "result")]
    for node, microseconds in zip(plan.nodes, times, strict=True):
        share = f"{microseconds / total:.1%}"
        rows.append((str(node.number), node.op, node.backend, f"{microseconds:.1f}", share, repr(node.outputs[0])))
    rows.append(("", "total", "", f"{total:.1f}", "", ""))
    return display.table(rows) + "\n"


def _time_nodes(
    plan: Plan, sources: Sequence[Data], device: "Device | None", key: Array | None, mode: Mode
) -> list[float]:
    """The microseconds of each node. A value's data is dropped after its last reader, to save memory."""
    data = dict(zip(plan.sources, sources, strict=True))
    last_reader = {value: node for node in plan.nodes for value in node.operands}
    times = []
    for node in plan.nodes:
        inputs = list(dict.fromkeys(node.operands))
        function = plan_for_nodes(inputs, [node], list(node.outputs), device).function
        operands = [data[value] for value in inputs]
        seconds = []
        for _ in range(RUNS):
            start = time.perf_counter()
            results = jax.block_until_ready(function(operands, key, mode))
            seconds.append(time.perf_counter() - start)
        times.append(1e6 * min(seconds))

        data.update(zip(node.outputs, results, strict=True))
        for value in inputs:
            if last_reader[value] is node:
                del data[value]
    return times
