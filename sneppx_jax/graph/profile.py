"""The time of each node of a plan, run by itself."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from sneppx_jax._text import printable
from sneppx_jax.graph.display import aligned
from sneppx_jax.graph.plan import Plan, plan_of

if TYPE_CHECKING:
    from sneppx_jax.photonic import Device

RUNS = 4
"""Of each node. The fastest counts, which leaves out the one that compiles."""


def profile(whole: Plan, sources: Sequence[Any], device: "Device | None", key: Array | None) -> str:
    """A table of text with a row for each node."""
    data, times = dict(zip(whole.sources, sources, strict=True)), []
    last_reader = {value: node for node in whole.nodes for value in node.inputs}
    for node in whole.nodes:
        inputs = list(dict.fromkeys(filter(None, node.inputs)))
        function, operands = plan_of(inputs, [node], list(node.outputs), device).function, [data[x] for x in inputs]
        runs = []
        for _ in range(RUNS):
            start = time.perf_counter()
            results = jax.block_until_ready(function(operands, key))
            runs.append(1e6 * (time.perf_counter() - start))
        times.append(min(runs))
        data.update(zip(node.outputs, results, strict=True))
        for value in inputs:
            if last_reader[value] is node:
                del data[value]
    total = sum(times)
    rows = [
        (str(node.number), node.op, node.backend, f"{t:.1f}", f"{t / total:.1%}", printable(repr(node.outputs[0])))
        for node, t in zip(whole.nodes, times, strict=True)
    ]
    header = "node", "operation", "backend", "microseconds", "share", "result"
    return aligned([header, *rows, ("", "total", "", f"{total:.1f}", "", "")]) + "\n"
