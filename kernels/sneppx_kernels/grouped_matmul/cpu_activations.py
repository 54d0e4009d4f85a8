"""The bias and the activation of a block of a product, while the block is still in cache."""

import math

import numpy as np

from sneppx_kernels.runtime.simd import Lanes, absolute, exp, load_within, maximum, splat, store_within, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

_NONE, _RELU, _GELU, _SILU = range(4)
NUMBERS = {None: _NONE, "relu": _RELU, "gelu": _GELU, "silu": _SILU}

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@inlined
def sigmoid(x: Lanes) -> Lanes:
    small = exp(0.0 - absolute(x))
    return where(x < 0.0, small, 1.0) / (1.0 + small)


@inlined
def _gated(x: Lanes, gate: Lanes, gate_slope: Lanes) -> tuple[Lanes, Lanes]:
    """`x * sigmoid(gate)` and its derivative."""
    share = sigmoid(gate)
    return x * share, share + share * (1.0 - share) * x * gate_slope


@inlined
def _smooth(x: Lanes, activation: int) -> tuple[Lanes, Lanes]:
    if activation == _SILU:
        return _gated(x, x, splat(1.0, LANES))
    cubic = _GELU_CUBIC * x * x  # (1 + tanh(u)) / 2 is sigmoid(2 * u).
    return _gated(x, x * (_GELU_LINEAR + cubic), _GELU_LINEAR + 3.0 * cubic)


@compiled
def finish(y: np.ndarray, slopes: np.ndarray, bias: np.ndarray, activation: int) -> None:
    """`y = activation(y + bias)`, for one of `NUMBERS`. Unless it is empty, `slopes` gets a smooth one's derivative."""
    for i in range(len(y)):
        for j in range(0, y.shape[1], LANES):
            value = load_within(y, (i, j), LANES) + load_within(bias, (j,), LANES)
            if activation == _RELU:
                value = maximum(0.0, value)
            elif activation != _NONE:
                value, slope = _smooth(value, activation)
                if len(slopes):
                    store_within(slopes, (i, j), slope)
            store_within(y, (i, j), value)
