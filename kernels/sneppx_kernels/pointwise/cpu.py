"""SwiGLU on a CPU."""

from collections.abc import Sequence

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.rows.cpu import Runs, run_of
from sneppx_kernels.runtime.bridge import unsupported
from sneppx_kernels.runtime.sigmoids import sigmoid
from sneppx_kernels.runtime.simd import load_within, store_within
from sneppx_kernels.runtime.target import LANES, compiled

__all__ = ["backward", "forward", "unsupported"]


@compiled
def _forward(task: int, x: np.ndarray, y: np.ndarray, _: tuple[()], settings: tuple[int]) -> None:
    (count,) = settings
    width = y.shape[1]
    gates, ups = x[:, :width], x[:, width:]
    for i in run_of(task, count, x):
        for j in range(0, width, LANES):
            gate = load_within(gates, (i, j), LANES)
            store_within(y, (i, j), gate * sigmoid(gate) * load_within(ups, (i, j), LANES))


@compiled
def _backward(task: int, operands: tuple[np.ndarray, ...], dx: np.ndarray, _: tuple[()], settings: tuple[int]) -> None:
    x, dy = operands
    (count,) = settings
    width = dy.shape[1]
    gates, ups = x[:, :width], x[:, width:]
    dgates, dups = dx[:, :width], dx[:, width:]
    for i in run_of(task, count, x):
        for j in range(0, width, LANES):
            gate = load_within(gates, (i, j), LANES)
            share = sigmoid(gate)
            passed = share * load_within(dy, (i, j), LANES)
            store_within(dgates, (i, j), passed * (1.0 + gate * (1.0 - share)) * load_within(ups, (i, j), LANES))
            store_within(dups, (i, j), passed * gate)


def forward(x: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    runs = Runs(x, batch)
    return [runs.whole(runs.launch(_forward, runs.flat(x), ShapeDtypeStruct((runs.rows, runs.width // 2), x.dtype)))]


def backward(x: Array, y: Array, dy: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    runs = Runs(x, batch)
    return [runs.whole(runs.launch(_backward, (runs.flat(x), runs.flat(dy)), runs.like(x)))]
