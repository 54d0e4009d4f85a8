"""The calls of the vendor's native API. R stands for rounding to bfloat16, ties to even.

Each takes JAX, NumPy or other DLPack arrays, and neither casts nor broadcasts them.

Args:
    us: The first factors.
    vs: The second factors.
    device: The chip to emulate.
    key: Draws the noise of a noisy device.
"""

from __future__ import annotations

import warnings
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, BFloat16, Float32, Int16

from sneppx_jax._core.checks import check_array
from sneppx_jax._core.eager import one_call
from sneppx_jax.photonic import emulation
from sneppx_jax.photonic.chip import Chip, prepare
from sneppx_jax.photonic.device import IDEAL, Device
from sneppx_jax.photonic.fourier import transform
from sneppx_kernels.photonic.converters import rounded
from sneppx_kernels.runtime.dispatch import BackendName

_FIXED_POINT_ONE = 1000
"""1.0 in the fixed point of `mul_npu_i16`."""


class DLPackArray(Protocol):
    """An array of JAX, NumPy, PyTorch or any other library that speaks DLPack."""

    def __dlpack__(self) -> object: ...


def _operand(name: str, x: DLPackArray, axes: str, dtype: type, **sizes: int) -> Array:
    """Check an operand's shape and dtype, and bring it over from another library if need be."""
    if not isinstance(x, jax.Array | np.ndarray) and hasattr(x, "__dlpack__"):
        dtype_name = str(getattr(x, "dtype", "")).split(".")[-1]  # PyTorch writes "torch.float64".
        if dtype_name.endswith("64"):  # JAX would narrow it on the way in.
            raise TypeError(f"{name} must be an array of {dtype.__name__} dtype, got dtype {dtype_name}")
        x = jnp.from_dlpack(x)
    check_array(name, x, axes, dtype, **sizes)
    return cast(Array, x)


def _vectors(us: DLPackArray, vs: DLPackArray, dtype: type) -> tuple[Array, Array]:
    u = _operand("us", us, "length", dtype)
    v = _operand("vs", vs, "length", dtype, length=len(u))
    return u, v


def _warn_deprecated(name: str) -> None:
    warnings.warn(f"{name} is deprecated; use mul_npu with bfloat16 arrays", DeprecationWarning, stacklevel=3)


def mul_npu(
    us: DLPackArray,
    vs: DLPackArray,
    *,
    device: Device = IDEAL,
    key: Array | None = None,
    backend: BackendName | None = None,
) -> BFloat16[Array, " length"]:
    """R(u v) for two bfloat16 vectors of one length.

    >>> mul_npu(jnp.bfloat16([1.5, 17]), jnp.bfloat16([2, 17])).tolist()
    [3.0, 288.0]
    """
    u, v = _vectors(us, vs, jnp.bfloat16)
    return emulation.multiply(u, v, prepare(device, key), backend)


def mul_npu_f32(
    us: DLPackArray,
    vs: DLPackArray,
    *,
    device: Device = IDEAL,
    key: Array | None = None,
    backend: BackendName | None = None,
) -> Float32[Array, " length"]:
    """R(R(u) R(v)) for two float32 vectors. Deprecated: use `mul_npu`."""
    _warn_deprecated("mul_npu_f32")
    u, v = _vectors(us, vs, jnp.float32)
    return emulation.multiply(u, v, prepare(device, key), backend)


def mul_npu_i16(
    us: DLPackArray,
    vs: DLPackArray,
    *,
    device: Device = IDEAL,
    key: Array | None = None,
    backend: BackendName | None = None,
) -> Int16[Array, " length"]:
    """The product of two int16 vectors in which 1000 means 1.0, truncated and saturated. Deprecated: use `mul_npu`."""
    _warn_deprecated("mul_npu_i16")
    u, v = _vectors(us, vs, jnp.int16)
    return _multiply_fixed_point(u, v, prepare(device, key), backend)


@one_call("backend")
def _multiply_fixed_point(us: Array, vs: Array, chip: Chip, backend: BackendName | None) -> Array:
    u = rounded(us) / _FIXED_POINT_ONE
    v = rounded(vs) / _FIXED_POINT_ONE
    product = rounded(_FIXED_POINT_ONE * emulation.multiply(u, v, chip, backend))
    limits = jnp.iinfo(jnp.int16)
    return jnp.clip(product, limits.min, limits.max).astype(jnp.int16)


def linear_fprop(
    features: DLPackArray,
    weights: DLPackArray,
    *,
    device: Device = IDEAL,
    key: Array | None = None,
    backend: BackendName | None = None,
) -> BFloat16[Array, "batch out"]:
    """`features @ weights.T` for bfloat16 matrices: each product is rounded, and they are added in order in float32.

    Args:
        features: The inputs, as `[batch, in]`.
        weights: The weights, as `[out, in]`.

    >>> linear_fprop(jnp.bfloat16([[17, 1]]), jnp.bfloat16([[17, -288]])).tolist()
    [[0.0]]
    """
    x = _operand("features", features, "batch in", jnp.bfloat16)
    w = _operand("weights", weights, "out in", jnp.bfloat16, **{"in": x.shape[1]})
    return emulation.linear(x, w, prepare(device, key), backend)


def calc_scaled_periodic_nl_fprop(
    features: DLPackArray,
    weights: DLPackArray,
    *,
    device: Device = IDEAL,
    key: Array | None = None,
    backend: BackendName | None = None,
) -> BFloat16[Array, " length"]:
    """R(R(tcos u) v) for two bfloat16 vectors of one length. On the ideal device, tcos is the cosine.

    Args:
        features: The phases u.
        weights: The amplitudes v.
    """
    chip = prepare(device, key)
    phases = _operand("features", features, "length", jnp.bfloat16)
    amplitudes = _operand("weights", weights, "length", jnp.bfloat16, length=len(phases))
    return emulation.periodic(phases, amplitudes, device.tcos, chip, backend)


def dft(
    x: DLPackArray,
    *,
    device: Device = IDEAL,
    key: Array | None = None,
    backend: BackendName | None = None,
) -> BFloat16[Array, "batch size 2"]:
    """The discrete Fourier transform of each signal: R(sum over n of x[n] exp(-2 pi i k n / size)).

    Args:
        x: bfloat16, [batch, size, 2], with the real and the imaginary part on the last axis.
        device: The chip. Its input range, DAC, gain, noise and converter on sums apply.
        key: For the noise, if the device has any.
        backend: The kernels to use. By default, the fastest.

    >>> dft(jnp.bfloat16([[[0, 0], [1, 0], [0, 0], [0, 0]]])).astype(int).tolist()
    [[[1, 0], [0, -1], [-1, 0], [0, 1]]]
    """
    signals = _operand("x", x, "batch size parts", jnp.bfloat16, parts=2)
    return transform(signals, prepare(device, key), backend)
