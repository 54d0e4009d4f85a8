"""The five calls of the vendor's native API. R stands for rounding to bfloat16, ties to even.

Each takes JAX, NumPy or other DLPack arrays, and neither casts nor broadcasts them.
"""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, BFloat16, Float32, Int16

from sneppx_jax._checks import check_array
from sneppx_jax._eager import one_call
from sneppx_jax.photonic import emulation
from sneppx_jax.photonic.device import IDEAL, Device
from sneppx_jax.photonic.emulation import Chip, prepare, rounded
from sneppx_kernels.runtime.dispatch import BackendName

_ONE = 1000
"""1.0 in the fixed point of `mul_npu_i16`."""


def _operand(name: str, x: Any, axes: str, dtype: Any, **sizes: int) -> Array:
    if not isinstance(x, jax.Array | np.ndarray) and hasattr(x, "__dlpack__"):
        given = str(getattr(x, "dtype", "")).rpartition(".")[2]
        if given.endswith("64"):  # JAX would narrow it on the way in.
            raise TypeError(f"{name} must be an array of {dtype.__name__} dtype, got dtype {given}")
        x = jnp.from_dlpack(x)
    check_array(name, x, axes, dtype, **sizes)
    return x


def _vectors(dtype: Any, **operands: Any) -> tuple[Array, Array]:
    (first, u), (second, v) = operands.items()
    u = _operand(first, u, "length", dtype)
    return u, _operand(second, v, "length", dtype, length=len(u))


def _warn_deprecated(name: str) -> None:
    warnings.warn(f"{name} is deprecated; use mul_npu with bfloat16 arrays", DeprecationWarning, stacklevel=3)


def mul_npu(
    us: Any, vs: Any, *, device: Device = IDEAL, key: Array | None = None, backend: BackendName | None = None
) -> BFloat16[Array, " length"]:
    """R(u v) for two bfloat16 vectors of one length.

    >>> mul_npu(jnp.bfloat16([1.5, 17]), jnp.bfloat16([2, 17])).tolist()
    [3.0, 288.0]
    """
    return emulation.multiply(*_vectors(jnp.bfloat16, us=us, vs=vs), prepare(device, key), backend)


def mul_npu_f32(
    us: Any, vs: Any, *, device: Device = IDEAL, key: Array | None = None, backend: BackendName | None = None
) -> Float32[Array, " length"]:
    """R(R(u) R(v)) for two float32 vectors. Deprecated: use `mul_npu`."""
    _warn_deprecated("mul_npu_f32")
    return emulation.multiply(*_vectors(jnp.float32, us=us, vs=vs), prepare(device, key), backend)


def mul_npu_i16(
    us: Any, vs: Any, *, device: Device = IDEAL, key: Array | None = None, backend: BackendName | None = None
) -> Int16[Array, " length"]:
    """The product of two int16 vectors in which 1000 means 1.0, truncated and saturated. Deprecated: use `mul_npu`."""
    _warn_deprecated("mul_npu_i16")
    return _multiply_fixed_point(*_vectors(jnp.int16, us=us, vs=vs), prepare(device, key), backend)


@one_call("backend")
def _multiply_fixed_point(us: Array, vs: Array, chip: Chip, backend: BackendName | None) -> Array:
    product = emulation.multiply(rounded(us) / _ONE, rounded(vs) / _ONE, chip, backend)
    return jnp.clip(rounded(_ONE * product), -(2**15), 2**15 - 1).astype(jnp.int16)


def linear_fprop(
    features: Any, weights: Any, *, device: Device = IDEAL, key: Array | None = None, backend: BackendName | None = None
) -> BFloat16[Array, "batch out"]:
    """`features @ weights.T` for bfloat16 matrices: each product is rounded, and they are added in order in float32.

    >>> linear_fprop(jnp.bfloat16([[17, 1]]), jnp.bfloat16([[17, -288]])).tolist()
    [[0.0]]
    """
    features = _operand("features", features, "batch in", jnp.bfloat16)
    weights = _operand("weights", weights, "out in", jnp.bfloat16, **{"in": features.shape[1]})
    return emulation.linear(features, weights, prepare(device, key), backend)


def calc_scaled_periodic_nl_fprop(
    features: Any, weights: Any, *, device: Device = IDEAL, key: Array | None = None, backend: BackendName | None = None
) -> BFloat16[Array, " length"]:
    """R(R(tcos u) v) for two bfloat16 vectors of one length. On the ideal device, tcos is the cosine."""
    chip = prepare(device, key)
    return emulation.periodic(*_vectors(jnp.bfloat16, features=features, weights=weights), device.tcos, chip, backend)
