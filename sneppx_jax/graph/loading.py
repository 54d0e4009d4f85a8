"""Read a graph from a file. Each step passes the builder's own checks, and names an operation of a fixed table."""

from __future__ import annotations

import inspect
from pathlib import Path

import jax

from sneppx_jax import ops, quant
from sneppx_jax._core.checks import check_int
from sneppx_jax._core.sealed_files import Arrays, Json
from sneppx_jax.graph import axes, elementwise, images, products
from sneppx_jax.graph.batch import BATCH
from sneppx_jax.graph.builder import GraphBuilder
from sneppx_jax.graph.emitter import check_name
from sneppx_jax.graph.ir import BITS, Lifetime, NodeFunction, Value, as_dtype
from sneppx_jax.graph.leaves import check_data, check_weights
from sneppx_jax.graph.saving import FORMAT, check_size

_NAMED_AS_IN_OPS = """
    abs add atan avgpool2d avgpool2d_backward batchnorm2d batchnorm2d_backward bias_add broadcast cast channel_affine
    col2im conv2d div dynamic_scale embedding exp gelu glu im2col layer_norm layout_convert leaky_relu less_equal
    log_softmax matmul max maximum maxpool2d maxpool2d_backward mean minimum mul nll_loss permute relu reshape
    rms_norm scalar_add scale select sigmoid silu slice slice_channels softmax softplus spatial_mean
    spatial_mean_backward sub sum sum_channels sum_rows tanh transpose upsample2d upsample2d_backward zeros
"""

_FUNCTIONS: dict[str, NodeFunction] = {
    **{name: getattr(ops, name) for name in _NAMED_AS_IN_OPS.split()},
    "activation_backward": elementwise.activation_backward,
    "attention": products.attention,
    "attention_int8_hybrid": products.attention_int8_hybrid,
    "col2im_with_extents": ops.col2im,
    "concat": axes.concat,
    "concat_channels": images.concat_channels,
    "dequantize": products.dequantize,
    "divide": ops.div,
    "dropout": elementwise.dropout,
    "im2col_with_extents": ops.im2col,
    "maxpool2d_with_extents": ops.maxpool2d,
    "multiply": ops.mul,
    "quantized_matmul": products.quantized_matmul,
    "rope": products.rope,
    "scalar_exp": ops.exp,
    "scalar_log": ops.log,
    "scalar_multiply": ops.scale,
    "scalar_sqrt": ops.sqrt,
    "subtract": ops.sub,
}
"""All that a file can call. Files store these names and those of their options, so neither may change."""


def load(path: Path | str) -> GraphBuilder:
    """The graph in a file, with its stored data as `weights`. Loading runs no code from the file.

    Args:
        path: A file that `GraphBuilder.save` or `Executor.save` wrote.

    Raises:
        ValueError: If the file is damaged, of another kind, or from a later version.
    """
    with FORMAT.read(path) as (document, arrays):
        loader = _Loader(arrays)
        loader.take_steps(document["steps"])
        for value_id, label in document["labels"]:
            loader.label(loader.existing(value_id), label)
        for name in document["weights"]:
            loader.weights[name] = loader.stored_data(name)
    return GraphBuilder(loader.graph())


class _Loader(GraphBuilder):
    """A builder that takes its orders from a file."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self._arrays = arrays
        self._stored_ids: set[int] = set()

    def take_steps(self, steps: list[Json]) -> None:
        self._stored_ids = {value_id for step in steps for value_id in step["outputs"]}
        for number, step in enumerate(steps):
            try:
                outputs = self._take_step(step)
                ids = [value.id for value in outputs]
                if ids != step["outputs"]:
                    raise ValueError(f"it gives the values {ids}, but lists {step['outputs']}")
                for value in outputs:
                    check_size(value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"in step {number}, {error}") from None

    def existing(self, value_id: int) -> Value:
        """The value of an earlier step."""
        check_int(0, id=value_id)
        if value_id < len(self._graph.values):
            return self._graph.values[value_id]
        if value_id in self._stored_ids:
            raise ValueError(f"value {value_id} is read before it is computed, as in a cycle")
        raise ValueError(f"there is no value {value_id}")

    def stored_data(self, name: str) -> jax.Array | quant.QuantizedWeights:
        leaf = self._graph.leaves[name]
        array = self._arrays[f"weights/{name}"]
        if leaf in self._graph.quantized:
            integers, scales = jax.device_put((array, self._arrays[f"scales/{name}"]))
            return check_weights(leaf, quant.QuantizedWeights.from_groups(integers, scales, BITS[leaf.dtype]))
        return jax.device_put(check_data(leaf, array))

    def _take_step(self, step: Json) -> tuple[Value, ...]:
        if step["op"] == "leaf":
            return (self._leaf(step),)
        if step["op"] == "constant":
            data = self._arrays[f"constants/{len(self._graph.values)}"]
            return (self.constant(data, data.dtype),)
        if step["op"] == "accumulate":
            acc, delta = map(self.existing, step["inputs"])
            return (self.accumulate(acc, delta),)
        if step["op"] == "cast_into":
            source, destination = map(self.existing, step["inputs"] + step["outputs"])
            self.cast_into(source, destination)
            return (destination,)
        return self._node(step)

    def _leaf(self, step: Json) -> Value:
        check_name(step["name"])
        shape = _option(step["shape"])
        leaf = self._declare("leaf", shape, step["dtype"], Lifetime(step["lifetime"]), step["layout"], step["name"])
        if step["quantized"]:
            self._graph.check_scalable("a quantised leaf", leaf)
            self._graph.quantized.add(leaf)
        return leaf

    def _node(self, step: Json) -> tuple[Value, ...]:
        op = step["op"]
        if op not in _FUNCTIONS:
            raise ValueError(f"{op!r:.60} is not an operation of this sneppx-jax")
        inputs = [None if value_id is None else self.existing(value_id) for value_id in step["inputs"]]
        options = {name: _option(option) for name, option in step["options"].items()}
        inspect.signature(_FUNCTIONS[op]).bind(*inputs, **options)  # So no option passes for a setting of `_emit_all`.
        operands = {f"inputs[{number}]": value for number, value in enumerate(inputs)}
        return self._emit_all(
            _FUNCTIONS[op],
            operands,
            op=op,
            backend=step["backend"],
            result_layout=step["layout"],
            optional=tuple(operands),  # The function refuses a None that it cannot do without.
            quantized=next((role for role, value in operands.items() if value in self._graph.quantized), None),
            **options,
        )


def _option(stored: Json) -> Json:
    """The inverse of `saving._option`."""
    match stored:
        case list():
            return tuple(map(_option, stored))
        case {"dtype": name}:
            return as_dtype(name)
        case {"geometry": sizes}:
            return ops.ConvGeometry(**sizes)
        case {"batch": int(factor)}:
            return factor * BATCH
        case dict():
            raise ValueError(f"{stored!r:.60} is not an option of this sneppx-jax")
    return stored
