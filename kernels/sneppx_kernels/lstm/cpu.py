"""An LSTM on a CPU. A task takes some rows through all the steps, so threads never wait for each other.

The weights are packed once for the whole sequence, and their gradient is one product after the last step.
"""

from collections.abc import Callable, Sequence
from math import ceil, prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.grouped_matmul import cpu as products
from sneppx_kernels.runtime import bridge
from sneppx_kernels.runtime.bridge import CORES, Arrays, floats, launch
from sneppx_kernels.runtime.indexed import reshaped
from sneppx_kernels.runtime.matrix import PANEL, copy, fill, matmul
from sneppx_kernels.runtime.partition import even_size
from sneppx_kernels.runtime.sigmoids import sigmoid, tanh
from sneppx_kernels.runtime.simd import Lanes, load_within, store_within
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["backward", "forward", "unsupported"]

FEWEST_ROWS, MOST_ROWS = 4, 48
"""A task's rows. Each task reads all the weights at every step."""

DEPTH = 128
"""Rows of a panel that stay in the L1 cache while the task's tiles pass over them."""


def unsupported(dtype: np.dtype) -> str | None:
    return bridge.unsupported(dtype, ("float32",))


@compiled
def _multiply(y: np.ndarray, x: np.ndarray, panels: np.ndarray) -> None:
    for panel in range(len(panels)):
        for k in range(0, x.shape[1], DEPTH):
            matmul(y[:, panel * PANEL : (panel + 1) * PANEL], x[:, k:], panels[panel, k : k + DEPTH], k > 0)


@inlined
def _load_gates(gates: np.ndarray, j: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    return (
        load_within(gates, (0, j), LANES),
        load_within(gates, (1, j), LANES),
        load_within(gates, (2, j), LANES),
        load_within(gates, (3, j), LANES),
    )


@inlined
def _activate(gates: np.ndarray, recurrent: np.ndarray, drive: np.ndarray, bias: np.ndarray) -> None:
    """`gates` has a row for each gate. The others have them side by side."""
    width = gates.shape[1]
    for gate in range(4):
        for j in range(0, width, LANES):
            place = (gate * width + j,)
            x = load_within(recurrent, place, LANES) + load_within(drive, place, LANES)
            x += load_within(bias, place, LANES)
            store_within(gates, (gate, j), tanh(x) if gate == 2 else sigmoid(x))


@compiled
def _forward(task: int, operands: Arrays, results: Arrays, scratch: np.ndarray, _: tuple[()]) -> None:
    drive, panels, bias, h0, c0 = operands
    h, gates, cells = results
    start = task * len(scratch)
    stop = min(start + len(scratch), len(h0))
    recurrent = scratch[: stop - start, : len(bias)]
    by_gate = 4, h0.shape[1]
    for t in range(len(drive)):
        earlier_h = h[t - 1] if t else h0
        earlier_c = cells[t - 1] if t else c0
        _multiply(recurrent, earlier_h[start:stop], panels)
        for row in range(start, stop):
            own = reshaped(gates[t, row], by_gate)
            _activate(own, recurrent[row - start], drive[t, row], bias)
            for j in range(0, h.shape[2], LANES):
                i, f, g, o = _load_gates(own, j)
                c = f * load_within(earlier_c, (row, j), LANES) + i * g
                store_within(cells, (t, row, j), c)
                store_within(h, (t, row, j), o * tanh(c))


@compiled
def _backward(task: int, operands: Arrays, results: Arrays, scratch: np.ndarray, _: tuple[()]) -> None:
    """`dh0` and `dc0` hold the gradient in the state that is being passed back."""
    panels, c0, gates, cells, dh, dc = operands
    ddrive, dh0, dc0 = results
    start = task * len(scratch)
    stop = min(start + len(scratch), len(c0))
    dgates = scratch[: stop - start, : gates.shape[2]]
    by_gate = 4, c0.shape[1]
    fill(dh0[start:stop], 0.0)
    fill(dc0[start:stop], 0.0)
    for t in range(len(gates) - 1, -1, -1):
        earlier_c = cells[t - 1] if t else c0
        for row in range(start, stop):
            own = reshaped(dgates[row - start], by_gate)
            for j in range(0, c0.shape[1], LANES):
                i, f, g, o = _load_gates(reshaped(gates[t, row], by_gate), j)
                squashed = tanh(load_within(cells, (t, row, j), LANES))
                dhidden = load_within(dh, (t, row, j), LANES) + load_within(dh0, (row, j), LANES)
                dcell = load_within(dc, (t, row, j), LANES) + load_within(dc0, (row, j), LANES)
                dcell += dhidden * o * (1.0 - squashed * squashed)
                store_within(own, (0, j), dcell * g * i * (1.0 - i))
                store_within(own, (1, j), dcell * load_within(earlier_c, (row, j), LANES) * f * (1.0 - f))
                store_within(own, (2, j), dcell * i * (1.0 - g * g))
                store_within(own, (3, j), dhidden * squashed * o * (1.0 - o))
                store_within(dc0, (row, j), dcell * f)
        copy(ddrive[t, start:stop], dgates)
        _multiply(dh0[start:stop], dgates, panels)


def _panels(w: Array) -> Array:
    """[panels, depth, columns]: the columns of one register tile, row after row."""
    count = ceil(w.shape[-1] / PANEL)
    padding = [(0, 0)] * (w.ndim - 1) + [(0, count * PANEL - w.shape[-1])]
    return jnp.pad(w, padding).reshape(*w.shape[:-1], count, PANEL).swapaxes(-2, -3)


def _launch(
    task: Callable[..., None],
    drive: Array,
    operands: tuple[Array, ...],
    shapes: Sequence[tuple],
    batch: tuple[int, ...],
) -> Sequence[Array]:
    time, rows, columns = drive.shape[-3:]
    shared_out = ceil(rows / ceil(CORES / max(prod(batch), 1)))
    task_rows = max(FEWEST_ROWS, even_size(shared_out, MOST_ROWS))
    return launch(
        task,
        batch=batch,
        tasks=ceil(rows / task_rows),
        cost=time * max(rows, FEWEST_ROWS) * columns * (columns // 2 + 100),
        operands=operands,
        results=tuple(floats(*shape) for shape in shapes),
        scratch=floats(task_rows, columns + LANES),  # One more vector in a row spreads a column over the cache's sets.
    )


def forward(drive: Array, w: Array, bias: Array, h0: Array, c0: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    states = drive.shape[-3], *h0.shape[-2:]
    h, gates, cells = _launch(
        _forward, drive, (drive, _panels(w), bias, h0, c0), [states, drive.shape[-3:], states], batch
    )
    return h, gates, cells, cells


def backward(
    drive: Array,
    w: Array,
    bias: Array,
    h0: Array,
    c0: Array,
    h: Array,
    gates: Array,
    cells: Array,
    dh: Array,
    dc: Array,
    *,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    operands = _panels(w.mT), c0, gates, cells, dh, dc
    ddrive, dh0, dc0 = _launch(_backward, gates, operands, [gates.shape[-3:], h0.shape[-2:], h0.shape[-2:]], batch)
    first = jnp.broadcast_to(h0[..., None, :, :], (*h.shape[:-3], 1, *h.shape[-2:]))
    earlier_h = jnp.concatenate([first, h], axis=-3)[..., :-1, :, :]
    x, y = (jax.lax.collapse(x, x.ndim - 3, x.ndim - 1) for x in (earlier_h, ddrive))
    one_group = jnp.full((1,) * (len(batch) + 1), x.shape[-2], jnp.int32)
    (dw,) = products.outer(x, y, one_group, batch=batch)
    return ddrive, dw.squeeze(-3), y.sum(-2), dh0, dc0
