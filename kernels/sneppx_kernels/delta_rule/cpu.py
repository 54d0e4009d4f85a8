"""The gated delta rule on a CPU, token by token, with a task for each head.

The columns of a head's state are independent, so a strip of them stays in the first cache for the whole sequence. A
token then costs four operations for each entry of the state, which is no more than the products of a chunked form.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.runtime import bridge
from sneppx_kernels.runtime.bridge import Buffer, Tree, floats, launch
from sneppx_kernels.runtime.indexed import item, prefetch, put
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.simd import Lanes, load, load_within, splat, store, store_within, total
from sneppx_kernels.runtime.target import CACHE_LINE, LANES, compiled, inlined

STRIP = 2 * LANES
"""Columns of the state that are taken together. Two vectors hide the latency of the sums."""


class Tokens(NamedTuple):
    """The operands that have a time axis, or their gradients."""

    q: Buffer
    k: Buffer
    v: Buffer
    kept: Buffer  # The exponential of the decay. Among gradients, that of the decay itself.
    beta: Buffer


class Strips(NamedTuple):
    """The backward pass's scratch: stacks of strips of the state."""

    checkpoints: Buffer  # Before each chunk of tokens.
    states: Buffer  # Before each token of one chunk, and after its last.
    gradient: Buffer  # One strip.


def unsupported(dtype: np.dtype) -> str | None:
    return bridge.unsupported(dtype, ("float32",))


@inlined
def _read_strip(strip: np.ndarray, state: np.ndarray, column: int) -> None:
    for i in range(len(strip)):
        store(strip, (i, 0), load_within(state, (i, column), STRIP))


@inlined
def _write_strip(state: np.ndarray, column: int, strip: np.ndarray) -> None:
    for i in range(len(strip)):
        store_within(state, (i, column), load(strip, (i, 0), STRIP))


@inlined
def _recalled(strip: np.ndarray, k: np.ndarray, t: int, head: int) -> Lanes:
    """What the strip holds under token t's key."""
    value = splat(0.0, STRIP)
    for i in range(len(strip)):
        value += load(strip, (i, 0), STRIP) * item(k, (t, head, i))
    return value


@inlined
def _step(
    after: np.ndarray, before: np.ndarray, x: Tokens, t: int, head: int, column: int, recalled: Lanes
) -> tuple[Lanes, Lanes]:
    """Take token t. The same pass over the strip gives its output, and what the next token's key recalls."""
    kept = item(x.kept, (t, head))
    write = (load_within(x.v, (t, head, column), STRIP) - recalled * kept) * item(x.beta, (t, head))
    following = min(t + 1, len(x.k) - 1)
    output = splat(0.0, STRIP)
    next_recalled = splat(0.0, STRIP)
    for i in range(len(before)):
        row = load(before, (i, 0), STRIP) * kept + write * item(x.k, (t, head, i))
        store(after, (i, 0), row)
        output += row * item(x.q, (t, head, i))
        next_recalled += row * item(x.k, (following, head, i))
    return output, next_recalled


@inlined
def _run(
    outputs: np.ndarray, final: np.ndarray, state: np.ndarray, strip: np.ndarray, x: Tokens, head: int, count: int
) -> None:
    """One head's first `count` tokens. `final` may be `state`."""
    for column in range(0, x.v.shape[2], STRIP):
        _read_strip(strip, state, column)
        if count:
            recalled = _recalled(strip, x.k, 0, head)
            for t in range(count):
                output, recalled = _step(strip, strip, x, t, head, column, recalled)
                store_within(outputs, (t, head, column), output)
        _write_strip(final, column, strip)


@compiled
def _forward(
    head: int, operands: tuple[Tokens, np.ndarray], results: tuple[np.ndarray, ...], strip: np.ndarray, _: tuple[()]
) -> None:
    x, state = operands
    outputs, final = results
    _run(outputs, final[head], state[head], strip, x, head, len(x.k))


@compiled
def _continued(head: int, operands: Tree, results: tuple[np.ndarray, ...], strip: np.ndarray, _: tuple[()]) -> None:
    x, count, layer, _states = operands
    outputs, states = results
    state = states[max(0, min(layer[()], len(states) - 1)), head]
    for i in range(len(state)):  # It comes from main memory, which is slow to give it strip by strip.
        for column in range(0, state.shape[1], CACHE_LINE // state.itemsize):
            prefetch(state, (i, column))
    taken = max(0, min(count[()], len(x.k)))
    _run(outputs, state, state, strip, x, head, taken)
    fill(outputs[taken:, head], 0.0)


@compiled
def _replay(states: np.ndarray, x: Tokens, first: int, stop: int, head: int, column: int) -> None:
    """From the strip before token `first` in `states[0]`, the strip after each token up to `stop`."""
    recalled = _recalled(states[0], x.k, first, head)
    for t in range(first, stop):
        _, recalled = _step(states[t - first + 1], states[t - first], x, t, head, column, recalled)


@inlined
def _add(array: np.ndarray, index: tuple[int, ...], terms: Lanes) -> None:
    put(array, index, item(array, index) + total(terms))


@inlined
def _step_back(
    gradient: np.ndarray, before: np.ndarray, x: Tokens, dx: Tokens, doutput: Lanes, t: int, head: int, column: int
) -> None:
    """Turn the gradient of the strip after token t into that of the strip before, and add the token's to `dx`."""
    kept = item(x.kept, (t, head))
    beta = item(x.beta, (t, head))
    recalled = splat(0.0, STRIP)
    dwrite = splat(0.0, STRIP)
    for i in range(len(before)):
        key = item(x.k, (t, head, i))
        drow = load(gradient, (i, 0), STRIP) + doutput * item(x.q, (t, head, i))
        store(gradient, (i, 0), drow)
        dwrite += drow * key
        recalled += load(before, (i, 0), STRIP) * key

    error = load_within(x.v, (t, head, column), STRIP) - recalled * kept
    write = error * beta
    dvalue = dwrite * beta
    store_within(dx.v, (t, head, column), dvalue)
    _add(dx.beta, (t, head), dwrite * error)

    ddecay = splat(0.0, STRIP)
    for i in range(len(before)):
        key = item(x.k, (t, head, i))
        decayed = load(before, (i, 0), STRIP) * kept
        drow = load(gradient, (i, 0), STRIP)
        _add(dx.q, (t, head, i), (decayed + write * key) * doutput)
        _add(dx.k, (t, head, i), drow * write - decayed * dvalue)
        ddecayed = drow - dvalue * key
        ddecay += ddecayed * decayed
        store(gradient, (i, 0), ddecayed * kept)
    _add(dx.kept, (t, head), ddecay)


@compiled
def _backward(
    head: int,
    operands: tuple[Tokens, np.ndarray, np.ndarray, np.ndarray],
    results: tuple[Tokens, np.ndarray],
    scratch: Strips,
    chunk: int,
) -> None:
    """A pass forward leaves a checkpoint before each chunk. On the way back, each chunk's states are made again."""
    x, state, doutputs, dfinal = operands
    dx, dstate = results
    checkpoints, states, gradient = scratch
    time = len(x.k)
    num_chunks = (time + chunk - 1) // chunk
    fill(dx.q[:, head], 0.0)
    fill(dx.k[:, head], 0.0)
    for t in range(time):
        put(dx.kept, (t, head), 0.0)
        put(dx.beta, (t, head), 0.0)

    for column in range(0, x.v.shape[2], STRIP):
        _read_strip(checkpoints[0], state[head], column)
        for number in range(num_chunks - 1):
            _read_strip(states[0], checkpoints[number], 0)
            _replay(states, x, number * chunk, (number + 1) * chunk, head, column)
            _read_strip(checkpoints[number + 1], states[chunk], 0)

        _read_strip(gradient, dfinal[head], column)
        for number in range(num_chunks - 1, -1, -1):
            first = number * chunk
            last = min(first + chunk, time) - 1
            _read_strip(states[0], checkpoints[number], 0)
            _replay(states, x, first, last, head, column)
            for t in range(last, first - 1, -1):
                doutput = load_within(doutputs, (t, head, column), STRIP)
                _step_back(gradient, states[t - first], x, dx, doutput, t, head, column)
        _write_strip(dstate[head], column, gradient)


def _cost(k: Array, v: Array) -> int:
    return 8 * math.prod(k.shape[-3:]) * max(v.shape[-1], STRIP)


def forward(
    q: Array, k: Array, v: Array, decay: Array, beta: Array, state: Array, *, batch: tuple[int, ...]
) -> Sequence[Array]:
    _, heads, key_dim = k.shape[-3:]
    return launch(
        _forward,
        batch=batch,
        tasks=heads,
        cost=_cost(k, v),
        operands=(Tokens(q, k, v, jnp.exp(decay), beta), state),
        results=(floats(*v.shape[-3:]), floats(*state.shape[-3:])),
        scratch=floats(key_dim, STRIP),
    )


def continued(
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    beta: Array,
    count: Array,
    layer: Array,
    states: Array,
    *,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    _, heads, key_dim = k.shape[-3:]
    stack_shape = states.shape[-4:]
    return launch(
        _continued,
        batch=batch,
        tasks=heads,
        cost=_cost(k, v),
        operands=(Tokens(q, k, v, jnp.exp(decay), beta), count, layer, jnp.broadcast_to(states, batch + stack_shape)),
        results=(floats(*v.shape[-3:]), floats(*stack_shape)),
        scratch=floats(key_dim, STRIP),
        updates_last=True,
    )


def backward(
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    beta: Array,
    state: Array,
    outputs: Array,
    doutputs: Array,
    dfinal: Array,
    *,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    time, heads, key_dim = k.shape[-3:]
    chunk = math.isqrt(time) + 1  # This takes the least scratch, and covers the tokens in at most `chunk` chunks.
    tokens = Tokens(q, k, v, jnp.exp(decay), beta)
    gradients, dstate = launch(
        _backward,
        batch=batch,
        tasks=heads,
        cost=6 * _cost(k, v),
        operands=(tokens, state, doutputs, dfinal),
        results=(Tokens(*(floats(*x.shape[len(batch) :]) for x in tokens)), floats(*state.shape[-3:])),
        scratch=Strips(floats(chunk, key_dim, STRIP), floats(chunk + 1, key_dim, STRIP), floats(key_dim, STRIP)),
        settings=chunk,
    )
    return [*gradients, dstate]
