"""Only the sums are tuned code. `affine` is left to XLA, which fuses it, and its transpose is the sums."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from sneppx_kernels.channels import xla
from sneppx_kernels.channels.xla import PIXELS, Images, PerChannel
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.runtime.sharding import left_to_xla


def _reduction(name: str, ranks: Sequence[int]) -> Kernel:
    return Kernel(
        f"channel_{name}",
        ranks=ranks,
        results=lambda x, *_: [ShapeDtypeStruct(x.shape[-1:], x.dtype)] * 2,
        xla=getattr(xla, name),
        tuned={"cpu": Implementation("sneppx_kernels.channels.cpu", name)},
        xla_if_partitioned=True,
    )


_sums, _moments = _reduction("sums", (4, 4, 1)), _reduction("moments", (4,))
_affine = Kernel(
    "channel_affine",
    ranks=(1, 1, 4, 1),
    results=lambda gain, shift, x, _: [x],
    xla=xla.affine,
    tuned={"cpu": Implementation("sneppx_kernels.channels.cpu", "")},
)


def _moments_jvp(operands: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Any:
    (x,), (dx,) = operands, tangents
    mean, variance = _moments(x, **params)
    products, total = _sums(dx, x, mean, **params)
    count = math.prod(x.shape[-4:-1])
    return (mean, variance), (total / count, 2 * products / count)


def _affine_jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    (gain, _, x, center), (dgain, dshift, dx, dcenter) = operands, map(ad.instantiate_zeros, tangents)
    (dy,) = _affine(dgain, dshift - gain * dcenter, x, center, **params)
    return _affine(*operands, **params), [dy + dx * jnp.expand_dims(gain, [axis - 4 for axis in PIXELS])]


_moments.define_jvp(_moments_jvp)
_affine.define_jvp(_affine_jvp)
_affine.define_transpose(lambda dy, gain, shift, *fixed, **params: (*_sums(*dy, *fixed, **params), None, None))
_sums.define_transpose(lambda both, y, *fixed, **params: (*_affine(*both, *fixed, **params), None, None))


def moments(x: Images, *, backend: str | None) -> Sequence[PerChannel]:
    """The mean and the biased variance."""
    return xla.moments(x) if left_to_xla(backend, x) else _moments(x, backend=backend)


def affine(x: Images, center: PerChannel, gain: PerChannel, shift: PerChannel, *, backend: str | None) -> Images:
    """`(x - center) * gain + shift`, for operands of one dtype."""
    operands = gain, shift, x, center
    return (xla.affine(*operands) if left_to_xla(backend, *operands) else _affine(*operands, backend=backend))[0]
