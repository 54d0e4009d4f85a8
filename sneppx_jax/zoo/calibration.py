"""INT4 weights that are fitted to a text, one matrix after another.

The text runs through two copies of the model, a layer at a time: the *teacher*, at INT8, and the one being made. Each
matrix is rounded so that, for the inputs that it gets in the second, it gives the teacher's outputs.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from rich.console import Console
from rich.progress import track

from sneppx_jax._core.checks import check_int
from sneppx_jax.quant.compensation import INT4, Statistics, quantize_for
from sneppx_jax.quant.weights import QuantizedWeights
from sneppx_jax.zoo import layer_by_layer
from sneppx_jax.zoo.base_decoder import with_leaves
from sneppx_jax.zoo.calibration_text import Text, TokenRows, token_rows
from sneppx_jax.zoo.decoder import Decoder
from sneppx_jax.zoo.layer_by_layer import OneLayer, State
from sneppx_jax.zoo.scope import Hidden

ROW = 256
"""The tokens in a row."""
BATCH = 8
"""The rows that run together."""
RESIDUAL_SHARE = 0.2
"""How much of the error in the residual stream a matrix that adds to it tries to undo. More would fit the noise."""

_trace = jax.jit(layer_by_layer.trace, static_argnames="stack")


@functools.partial(jax.jit, static_argnames="stack")
def _advance(model: Decoder, stack: int, layer: OneLayer, state: State) -> State:
    return layer_by_layer.trace(model, stack, layer, state).state


def _adds_to_residual(model: Decoder, stack: int, name: str) -> bool:
    """A matrix that is split by columns ends its part of the layer, unless a norm follows."""
    architecture = model.config.architecture
    layer = architecture.stacks[stack].layer
    split = architecture.slots[1 + stack][name].split
    has_output_norms = layer.attention_output_norm is not None or layer.mlp_output_norm is not None
    return split is not None and split.axis == "columns" and not has_output_norms


@functools.partial(jax.jit, static_argnames=("stack", "name"))
def _statistics(
    model: Decoder, stack: int, layer: OneLayer, state: State, name: str, exact: Array, exact_x: Hidden
) -> Statistics:
    """Of the matrix `name`, whose inputs in the teacher were `exact`. There the layer's input was `exact_x`."""
    trace = layer_by_layer.trace(model, stack, layer, state)
    sizes = trace.group_sizes[name]
    if sizes is not None:
        return Statistics.of_groups(trace.inputs[name], sizes)  # The two copies may send a token to different experts.
    if not _adds_to_residual(model, stack, name):
        return Statistics.of(trace.inputs[name], exact)
    error = (exact_x - state.x).reshape(len(exact), -1)
    return Statistics.of(trace.inputs[name], exact, RESIDUAL_SHARE * error)


@functools.partial(jax.jit, donate_argnums=0)
def _sum(first: Statistics, second: Statistics) -> Statistics:
    return jax.tree.map(jnp.add, first, second)


def _int4_names(model: Decoder, group: int) -> list[str]:
    """Of those in a group of the model's arrays that become INT4, in the order in which a layer uses them."""
    return [name for name, slot in model.config.architecture.slots[group].items() if slot.format(INT4) == INT4]


def _round_layer(
    model: Decoder, teacher: Decoder, stack: int, layer: OneLayer, states: list[State], teacher_states: list[State]
) -> tuple[OneLayer, list[State]]:
    """The teacher's `layer` at INT4, for the batches that come to it as `states`, and the teacher's next states."""
    traces = [_trace(teacher, stack, layer, state) for state in teacher_states]
    originals = OneLayer.of(model, stack, layer.number).arrays
    for name in _int4_names(model, 1 + stack):
        by_batch = (
            _statistics(teacher, stack, layer, state, name, trace.inputs[name], exact.x)
            for state, exact, trace in zip(states, teacher_states, traces, strict=True)
        )
        original = originals[name]
        floats = original.dequantize() if isinstance(original, QuantizedWeights) else original
        rounded = quantize_for(floats, functools.reduce(_sum, by_batch))
        if not np.isfinite(rounded.scales).all():
            raise FloatingPointError(f"the weights or the inputs of {name} in layer {layer.number} are not finite")
        layer = layer._replace(arrays={**layer.arrays, name: rounded})
    return layer, [trace.state for trace in traces]


def _round_layers(model: Decoder, teacher: Decoder, rows: TokenRows, progress: bool) -> Decoder:
    stacks = model.config.architecture.stacks
    in_order = sorted((number, stack) for stack in range(len(stacks)) for number in stacks[stack].numbers)
    states = [layer_by_layer.start(teacher, batch) for batch in np.split(rows.astype(np.int32), len(rows) // BATCH)]
    teacher_states = states
    made: list[list[OneLayer]] = [[] for _ in stacks]
    for number, stack in track(in_order, "Calibrating", console=Console(stderr=True), disable=not progress):
        layer = OneLayer.of(teacher, stack, number)
        layer, teacher_states = _round_layer(model, teacher, stack, layer, states, teacher_states)
        states = [_advance(teacher, stack, layer, state) for state in states]
        made[stack].append(layer)

    stacked = [jax.tree.map(lambda *arrays: jnp.stack(arrays), *(layer.arrays for layer in own)) for own in made]
    return with_leaves(teacher, [teacher.arrays()[0], *stacked])


def calibrate(
    model: Decoder,
    text: Text | None = None,
    *,
    num_tokens: int = 32_768,
    key: PRNGKeyArray | None = None,
    progress: bool = False,
) -> Decoder:
    """Like `model.quantized("int4")`, as small and as fast, with rounding errors that are fitted to cancel.

    Args:
        model: Its weights are floats or INT8.
        text: Like what the model will meet, as a string or token ids. Its excerpts are up to a quarter of the tokens.
            The model writes the others, so that the result suits text of other kinds too.
        num_tokens: How many to calibrate on, rounded up to whole batches. The time grows in proportion.
        key: Decides what the model writes. By default `jax.random.key(0)`.
        progress: Show a bar.
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"model must be a zoo.Decoder that is not sharded, got {type(model).__name__}")
    check_int(1, num_tokens=num_tokens)
    weights = [array for group in model.arrays() for array in group.values()]
    if any(isinstance(array, QuantizedWeights) and array.format == INT4 for array in weights):
        raise ValueError("model is already INT4; calibrate its original, as floats or INT8")
    teacher = model.quantized("int8")
    length = min(ROW, model.context)
    count = BATCH * -(-num_tokens // (BATCH * length))
    rows = token_rows(teacher, text, count, length, jax.random.key(0) if key is None else key)
    return _round_layers(model, teacher, rows, progress)
