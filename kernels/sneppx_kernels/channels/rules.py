"""Only the sums are tuned code. `affine` is left to XLA, which fuses it, and its transpose is the sums.

A frame, which is the operands `center` and `scale`, has no derivative.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.interpreters import ad

from sneppx_kernels.channels import xla
from sneppx_kernels.channels.xla import PIXELS, Images, PerChannel
from sneppx_kernels.rows.frame import Frame
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.runtime.sharding import left_to_xla


def _reduction(name: str, ranks: Sequence[int], results: int) -> Kernel:
    return Kernel(
        f"channel_{name}",
        ranks=ranks,
        results=lambda x, *_: [ShapeDtypeStruct(x.shape[-1:], x.dtype)] * results,
        xla=getattr(xla, name),
        tuned={"cpu": Implementation("sneppx_kernels.channels.cpu", name)},
        xla_if_partitioned=True,
    )


_extent = _reduction("extent", (4,), results=3)
_sums = _reduction("sums", (4, 4, 1, 1), results=2)
_powers = _reduction("powers", (4, 1, 1), results=2)
_affine = Kernel(
    "channel_affine",
    ranks=(1, 1, 4, 1, 1),
    results=lambda gain, shift, x, *_: [x],
    xla=xla.affine,
    tuned={"cpu": Implementation("sneppx_kernels.channels.cpu", "")},
)


def _powers_jvp(operands: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Any:
    x, center, scale = operands
    products, total = _sums(tangents[0], x, center, scale, **params)
    return _powers(*operands, **params), (2 * scale * products, scale * total)


def _affine_jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    gain, _, x, center, scale = operands
    dgain, dshift, dx = map(ad.instantiate_zeros, tangents[:3])
    (dy,) = _affine(dgain, dshift, x, center, scale, **params)
    slope = jnp.expand_dims(gain * scale, [axis - 4 for axis in PIXELS])
    return _affine(*operands, **params), [dy + dx * slope]


_powers.define_jvp(_powers_jvp)
_affine.define_jvp(_affine_jvp)
_affine.define_transpose(lambda dy, gain, shift, *fixed, **params: (*_sums(*dy, *fixed, **params), None, None, None))
_sums.define_transpose(lambda both, y, *fixed, **params: (*_affine(*both, *fixed, **params), None, None, None))


def _call(kernel: Kernel, *operands: Array, backend: str | None) -> Sequence[Array]:
    return kernel.xla(*operands) if left_to_xla(backend, *operands) else kernel(*operands, backend=backend)


def frame_of(x: Images, epsilon: float | Array, *, backend: str | None) -> Frame:
    low, mean, high = _call(_extent, lax.stop_gradient(x), backend=backend)
    return Frame.of(low, mean, high, epsilon)


def moments(x: Images, frame: Frame, *, backend: str | None) -> tuple[PerChannel, PerChannel]:
    """The mean and the biased variance of the framed values. The frame's center must be near the mean."""
    count = math.prod(x.shape[:-1])
    squares, total = _call(_powers, x, *frame, backend=backend)
    mean = total / count
    variance = squares / count - mean**2
    return mean, jnp.where(variance < 0, 0, variance)


def affine(x: Images, frame: Frame, gain: PerChannel, shift: PerChannel, *, backend: str | None) -> Images:
    """The framed values times `gain`, plus `shift`, for operands of one dtype."""
    return _call(_affine, gain, shift, x, *frame, backend=backend)[0]
