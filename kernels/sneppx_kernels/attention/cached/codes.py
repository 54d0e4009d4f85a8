"""Keys and values as INT8 codes, with a float32 scale for each 32 channels.

A code `c` with a scale `s` stands for `s * c`, or for `s * c**3` where `s` is negative. Cubic codes are finest near
zero, so the small channels of a group survive beside an outlier that would round all their linear codes to zero.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from sneppx_kernels.quant_matmul.layout import GROUP, pad, scaled
from sneppx_kernels.quant_matmul.xla import round_to_int8

Codes = Int8[Array, "*batch dim"]
Scales = Float[Array, "*batch groups"]


def _for_each_channel(x: Array, dim: int) -> Array:
    return jnp.repeat(x, GROUP, axis=-1)[..., :dim]


def decode(codes: Codes, scales: Scales) -> Float[Array, "*batch dim"]:
    codes = codes.astype(jnp.float32)
    is_cubic = _for_each_channel(scales < 0, codes.shape[-1])
    return scaled(jnp.where(is_cubic, codes**3, codes), scales)


def encode(x: Float[Array, "*batch dim"]) -> tuple[Codes, Scales]:
    """A group gets cubic codes if they at least halve its error."""
    x = x.astype(jnp.float32)
    dim = x.shape[-1]
    linear_codes, linear_scales = round_to_int8(x)
    cubic_scales = -linear_scales / 127**2
    cubic_codes = jnp.rint(jnp.cbrt(x / _for_each_channel(cubic_scales, dim))).astype(jnp.int8)

    def error(codes: Codes, scales: Scales) -> Array:
        errors = jnp.abs(decode(codes, scales) - x)
        return pad(errors, GROUP).reshape(*scales.shape, GROUP).sum(-1)

    is_cubic = 2 * error(cubic_codes, cubic_scales) < error(linear_codes, linear_scales)
    codes = jnp.where(_for_each_channel(is_cubic, dim), cubic_codes, linear_codes)
    return codes, jnp.where(is_cubic, cubic_scales, linear_scales)
