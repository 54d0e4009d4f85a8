"""The definition of the convolution, and its transposes by JAX's own rules."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_kernels.convolution.windows import Windows

Images = Float[Array, "images height width channels"]
Filters = Float[Array, "taps_h taps_w group_channels out"]
Outputs = Float[Array, "images out_h out_w out"]
Bias = Float[Array, " out"]


def plus_bias(y: Outputs, bias: Bias | None) -> Outputs:
    """Both may have batch axes in front, equally many."""
    return y if bias is None else y + bias[..., None, None, None, :]


def forward(x: Images, w: Filters, bias: Bias | None, *, windows: Windows, groups: int) -> tuple[Outputs]:
    padding = [window.padding for window in windows]
    if any(zeros < 0 for sides in padding for zeros in sides):  # XLA on a CPU can then give arbitrary values.
        widths = [(0, 0, 0), *((before, after, 0) for before, after in padding), (0, 0, 0)]
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), widths)
        padding = [(0, 0), (0, 0)]
    y = jax.lax.conv_general_dilated(
        x,
        w,
        window_strides=[window.stride for window in windows],
        padding=padding,
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    return (plus_bias(y, bias),)


def to_images(y: Outputs, w: Filters, *, windows: Windows, groups: int) -> tuple[Images]:
    x = jnp.zeros_like(y, shape=(y.shape[0], windows[0].size, windows[1].size, groups * w.shape[2]))
    _, pullback = jax.vjp(lambda x: forward(x, w, None, windows=windows, groups=groups), x)
    return pullback((y,))


def to_filters(x: Images, y: Outputs, *, windows: Windows, groups: int) -> tuple[Filters]:
    w = jnp.zeros_like(x, shape=(windows[0].taps, windows[1].taps, x.shape[-1] // groups, y.shape[-1]))
    _, pullback = jax.vjp(lambda w: forward(x, w, None, windows=windows, groups=groups), w)
    return pullback((y,))
