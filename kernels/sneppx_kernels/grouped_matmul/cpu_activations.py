"""The bias and the activation of a block of a product, while the block is still in cache."""

import math

import numpy as np

from sneppx_kernels.runtime.simd import Lanes, absolute, exp, load_within, maximum, store_within, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

_NONE, _RELU, _GELU, _SILU = range(4)
NUMBERS = {None: _NONE, "relu": _RELU, "gelu": _GELU, "silu": _SILU}

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@inlined
def sigmoid(x: Lanes) -> Lanes:
    small = exp(0.0 - absolute(x))
    return where(x < 0.0, small, 1.0) / (1.0 + small)


@compiled
def finish(y: np.ndarray, bias: np.ndarray, activation: int) -> None:
    """`y = activation(y + bias)`, for one of `NUMBERS`."""
    for i in range(len(y)):
        for j in range(0, y.shape[1], LANES):
            value = load_within(y, (i, j), LANES) + load_within(bias, (j,), LANES)
            if activation == _RELU:
                value = maximum(0.0, value)
            elif activation == _GELU:  # (1 + tanh(u)) / 2 is sigmoid(2 * u).
                value *= sigmoid(_GELU_SLOPE * value * (1.0 + 0.044715 * value * value))
            elif activation == _SILU:
                value *= sigmoid(value)
            store_within(y, (i, j), value)
