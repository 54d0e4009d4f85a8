"""The numbers of `jax.random.normal`, up to rounding, for tasks that use them as they are drawn."""

import math

import numpy as np
from llvmlite import ir
from numba import types

from sneppx_kernels.random_numbers.cpu import fill_uniform
from sneppx_kernels.runtime.native import I32
from sneppx_kernels.runtime.simd import Lanes, load, splat, square_root, store, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.vector import Emitter, operation

_LOWEST = -1 + 2.0**-24
_ROOT_OF_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))
_LOG_2 = math.log(2)
_ROOT_OF_2 = math.sqrt(2)

# Giles's polynomials for the inverse error function ("Approximating the erfinv function"), from the highest power.
# fmt: off
_CENTRE = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503,
           -0.00417768164, 0.246640727, 1.50140941)
_TAILS = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613,
          0.00943887047, 1.00167406, 2.83297682)
# fmt: on


@operation(lambda x: types.UniTuple(x, 2))
def _split_exponent(emit: Emitter, x: ir.Value) -> list[ir.Value]:
    """A positive `x` as a mantissa between sqrt(1/2) and sqrt(2), and a power of two."""
    builder = emit.builder
    words = ir.VectorType(I32, x.type.count)
    bits = builder.bitcast(x, words)
    exponent = builder.ashr(builder.sub(bits, words(_ROOT_OF_HALF)), words(23))
    mantissa = builder.sub(bits, builder.shl(exponent, words(23)))
    return [builder.bitcast(mantissa, x.type), builder.sitofp(exponent, x.type)]


@inlined
def _log(x: Lanes) -> Lanes:
    """By the series of `2 atanh(z)`."""
    mantissa, exponent = _split_exponent(x)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    square = z * z
    return exponent * _LOG_2 + z * (((square * (2 / 7) + 2 / 5) * square + 2 / 3) * square + 2.0)


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    total = splat(coefficients[0], LANES)
    for number in range(1, len(coefficients)):
        total = total * x + coefficients[number]
    return total


@compiled
def fill_normal(chunk: np.ndarray, key: np.ndarray, first: int) -> None:
    """Write the key's numbers from the one at `first` on. `chunk` is contiguous, and whole vectors long."""
    fill_uniform(chunk, key, first)
    for i in range(0, len(chunk), LANES):
        x = 2.0 * load(chunk, (i,), LANES) + _LOWEST
        w = 0.0 - _log(1.0 - x * x)
        ratio = where(w < 5.0, _polynomial(_CENTRE, w - 2.5), _polynomial(_TAILS, square_root(w) - 3.0))
        store(chunk, (i,), _ROOT_OF_2 * ratio * x)
