"""The logistic function and tanh, on vectors."""

from sneppx_kernels.runtime.simd import Lanes, absolute, exp, where
from sneppx_kernels.runtime.target import inlined


@inlined
def sigmoid(x: Lanes) -> Lanes:
    small = exp(0.0 - absolute(x))
    return where(x < 0.0, small, 1.0) / (1.0 + small)


@inlined
def tanh(x: Lanes) -> Lanes:
    """By its series near 0, where the quotient would lose digits."""
    decay = exp(-2.0 * absolute(x))
    size = (1.0 - decay) / (1.0 + decay)
    square = x * x
    series = x * ((((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square + 1.0)
    return where(square < 1 / 16, series, where(x < 0.0, 0.0 - size, size))
