"""The bias and the activation of a block of a product, while the block is still in cache."""

import math

import numpy as np

from sneppx_kernels.runtime.sigmoids import sigmoid
from sneppx_kernels.runtime.simd import Lanes, absolute, exp, load_within, maximum, splat, store_within, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

_NONE, _RELU, _RELU6, _GELU, _EXACT_GELU, _SILU = range(6)
NUMBERS = {None: _NONE, "relu": _RELU, "relu6": _RELU6, "gelu": _GELU, "exact_gelu": _EXACT_GELU, "silu": _SILU}

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@inlined
def _gated(x: Lanes, gate: Lanes, gate_slope: Lanes) -> tuple[Lanes, Lanes]:
    """`x * sigmoid(gate)` and its derivative."""
    share = sigmoid(gate)
    return x * share, share + share * (1.0 - share) * x * gate_slope


@inlined
def _exact_gelu(x: Lanes) -> tuple[Lanes, Lanes]:
    """The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8."""
    density = _NORMAL_PEAK * exp(-0.5 * x * x)
    t = 1.0 / (1.0 + 0.2316419 * absolute(x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    share = where(x < 0.0, tail, 1.0 - tail)
    return x * share, share + x * density


@inlined
def activate(x: Lanes, activation: int) -> tuple[Lanes, Lanes]:
    """The value and the derivative of one of `NUMBERS`."""
    one = splat(1.0, LANES)
    if activation == _NONE:
        return x, one
    if activation == _RELU:
        return maximum(0.0, x), where(x > 0.0, one, 0.0)
    if activation == _RELU6:
        return where(x > 6.0, 6.0, maximum(0.0, x)), where((x > 0.0) & (x < 6.0), one, 0.0)
    if activation == _SILU:
        return _gated(x, x, one)
    if activation == _EXACT_GELU:
        return _exact_gelu(x)
    cubic = _GELU_CUBIC * x * x  # (1 + tanh(u)) / 2 is sigmoid(2 * u).
    return _gated(x, x * (_GELU_LINEAR + cubic), _GELU_LINEAR + 3.0 * cubic)


@compiled
def finish(y: np.ndarray, slopes: np.ndarray, bias: np.ndarray, activation: int) -> None:
    """`y = activation(y + bias)`. Unless it is empty, `slopes` gets the activation's derivative."""
    for i in range(len(y)):
        for j in range(0, y.shape[1], LANES):
            value, slope = activate(load_within(y, (i, j), LANES) + load_within(bias, (j,), LANES), activation)
            store_within(y, (i, j), value)
            if len(slopes):
                store_within(slopes, (i, j), slope)
