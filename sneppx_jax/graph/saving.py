"""Write a graph to a file, as the steps that build it again. `loading` takes those steps.

A step declares a leaf, declares a constant or adds a node, and lists the ids of the values that it gives. Computed
values have no stored type: loading infers it, as building did.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from jax.typing import ArrayLike

from sneppx_jax import quant
from sneppx_jax._core.sealed_files import Format, Json
from sneppx_jax.graph import batch
from sneppx_jax.graph.ir import Graph, Node, Value
from sneppx_jax.graph.leaves import Data
from sneppx_jax.ops import ConvGeometry

FORMAT = Format("sx.graph", version=1)

MAX_ELEMENTS = 2**40
"""The most in one value of a file, without its batch axes."""


def save(graph: Graph, weights: Mapping[str, Data], path: Path | str) -> None:
    """`weights` has checked data for some leaves, by name."""
    for value in graph.values:
        check_size(value)
    arrays: dict[str, ArrayLike] = {f"constants/{value.id}": data for value, data in graph.constants.items()}
    for name, data in weights.items():
        if isinstance(data, quant.QuantizedWeights):
            arrays[f"weights/{name}"], arrays[f"scales/{name}"] = _integers_and_scales(data)
        else:
            arrays[f"weights/{name}"] = data
    labels = [[value.id, graph.names[value.id]] for value in graph.producers if value.id in graph.names]
    document = {"steps": list(_steps(graph)), "labels": labels, "weights": list(weights)}
    FORMAT.write(path, document, arrays)


def check_size(value: Value) -> None:
    if math.prod(max(size, 1) for size in value.shape if not batch.is_symbolic(size)) > MAX_ELEMENTS:
        raise ValueError(f"{value} has more than 2**40 elements, the most that a file may declare")


def _integers_and_scales(weights: quant.QuantizedWeights) -> tuple[np.ndarray, np.ndarray]:
    """Unpacked, so that the file does not depend on the layout of today's kernel."""
    rows, inner = weights.features
    integers, scales = weights.format.unpack(np.asarray(weights.values), np.asarray(weights.scales))
    return integers[:rows, :inner], scales[:rows]


def _steps(graph: Graph) -> Iterator[Json]:
    """In an order that gives each value its id again, and each node its number."""
    declared = 0  # The values that the steps so far give.
    for node in graph.nodes:
        if node.op == "cast_into":  # It gives no new value, but writes to a declared one.
            needed = max(declared, node.operands[0].id + 1, node.outputs[0].id + 1)
            given = 0
        else:
            needed = node.outputs[0].id
            given = len(node.outputs)
        yield from (_declaration(value) for value in graph.values[declared:needed])
        yield _node(node)
        declared = needed + given
    yield from (_declaration(value) for value in graph.values[declared:])


def _declaration(value: Value) -> Json:
    graph = value.graph
    if value in graph.constants:
        return {"op": "constant", "outputs": [value.id]}
    return {
        "op": "leaf",
        "outputs": [value.id],
        "name": value.name if graph.is_leaf(value) else None,  # What `cast_into` computes has a label instead.
        "shape": _option(value.shape),
        "dtype": value.dtype.name,
        "lifetime": value.lifetime,
        "layout": value.layout,
        "quantized": value in graph.quantized,
    }


def _node(node: Node) -> Json:
    return {
        "op": node.op,
        "outputs": [value.id for value in node.outputs],
        "inputs": [None if value is None else value.id for value in node.inputs],
        "options": {name: _option(option) for name, option in node.options},
        "backend": node.backend,
        "layout": node.outputs[0].layout,
    }


def _option(option: object) -> Json:
    """What JSON has no form for becomes an object with one key, which says what it is."""
    if option is None or isinstance(option, bool | int | float | str):
        return option
    if isinstance(option, tuple):
        return [_option(entry) for entry in option]
    if isinstance(option, np.dtype):
        return {"dtype": option.name}
    if isinstance(option, ConvGeometry):
        return {"geometry": {name: int(size) for name, size in dataclasses.asdict(option).items()}}
    if batch.is_symbolic(option):
        return {"batch": batch.factor_of(option)}
    raise TypeError(f"a file cannot hold the option {option!r}; build the node with a plain number")
